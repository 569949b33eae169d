"""A conversation that the cluster keeps: each turn sends, and computes, only what is new."""

from uuid import uuid4

from openai import OpenAI

client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
conversation = client.conversations.create(items=[{"role": "system", "content": "Be brief."}])

for question in ("What is the capital of France?", "And of Italy?"):
    response = client.responses.create(
        conversation=conversation.id,
        input=question,
        max_output_tokens=24,
        extra_headers={"Idempotency-Key": uuid4().hex},  # so that a retry cannot add a second turn
    )
    usage = response.usage
    print(f"> {question}\n{response.output_text}")
    print(
        f"[state: {response.state['source']}; "
        f"{usage.input_tokens_details.cached_tokens} of {usage.input_tokens} tokens cached]"
    )

client.conversations.delete(conversation.id)
