"""Exact memory: a fact is saved, corrected, and recalled in a conversation that never heard it."""

from uuid import uuid4

from openai import OpenAI

client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY

fact = client.post("/facts", body={"text": "My locker code is 4711."}, cast_to=object)
client.post(f"/facts/{fact['id']}", body={"text": "My locker code is 8203."}, cast_to=object)

conversation = client.conversations.create()
response = client.responses.create(
    conversation=conversation.id,
    input="What is my locker code?",
    max_output_tokens=24,
    temperature=0,
    extra_body={"recall": True},
    extra_headers={"Idempotency-Key": uuid4().hex},
)
print("recalled:", [hit["text"] for hit in response.recall])
print(response.output_text)

client.conversations.delete(conversation.id)
client.delete(f"/facts/{fact['id']}?erase=true", cast_to=object)
