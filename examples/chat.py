"""An ordinary chat client. It sends the whole history, and the cluster reuses what it has seen."""

from openai import OpenAI

client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
model = client.models.list().data[0].id
messages = [{"role": "system", "content": "Be brief."}]

for question in ("Name a planet.", "Name another."):
    messages.append({"role": "user", "content": question})
    completion = client.chat.completions.create(model=model, messages=messages, max_tokens=24)
    messages.append(completion.choices[0].message)
    usage = completion.usage
    print(f"> {question}\n{messages[-1].content}")
    print(f"[{usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} tokens cached]")
