"""A streamed reply. Its last event comes after the commit, and carries the whole response."""

from uuid import uuid4

from openai import OpenAI

client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
conversation = client.conversations.create()

for event in client.responses.create(
    conversation=conversation.id,
    input="Tell me a short story.",
    max_output_tokens=48,
    stream=True,
    extra_headers={"Idempotency-Key": uuid4().hex},
):
    if event.type == "response.output_text.delta":
        print(event.delta, end="", flush=True)
    elif event.type in ("response.completed", "response.incomplete"):
        print(f"\n[committed at position {event.response.state['position']}]")

client.conversations.delete(conversation.id)
