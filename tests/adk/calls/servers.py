"""Two providers' wire protocols. Each asks for the tool `track`, and answers once it has the result."""

import base64
import json

SIGNATURE = bytes(range(256))
CALL_ID = "call_7Qx"
WORDS = ["It is ", "in Oslo."]


class Provider:
    """`faults` meet the requests for the answer, one each: an HTTP status, or "cut"."""

    def __init__(self):
        self.faults, self.requests, self.headers, self.steps = [], [], [], []
        self.retry_after = None

    def __call__(self, exchange):
        request = json.loads(exchange.body)
        has_result = self.has_result(request)
        self.requests.append(request)
        self.headers.append(str(exchange.headers))
        self.steps.append("answer" if has_result else "call")
        fault = self.faults.pop(0) if has_result and self.faults else None
        if isinstance(fault, int):
            exchange.retry_after = self.retry_after
            exchange.send({"error": {"code": fault, "message": "Try later.", "status": "UNAVAILABLE"}}, fault)
        elif "alt=sse" in exchange.path or request.get("stream"):
            exchange.send_events(self.chunks(has_result), cut=fault == "cut")
        else:
            exchange.send(self.whole(has_result))


class GeminiProvider(Provider):
    def has_result(self, request):
        return "functionResponse" in request["contents"][-1]["parts"][0]

    def whole(self, has_result):
        signature = base64.b64encode(SIGNATURE).decode()
        call = {"functionCall": {"name": "track", "args": {}}, "thoughtSignature": signature}
        return self._response({"text": "".join(WORDS)} if has_result else call)

    def chunks(self, has_result):
        if not has_result:
            return [self.whole(has_result)]
        return [self._response({"text": WORDS[0]}, None), self._response({"text": WORDS[1]})]

    def _response(self, part, finish="STOP"):
        return {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": finish}],
            "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15},
        }

    def check_history(self):
        sent = self.requests[-1]["contents"][1]["parts"][0]["thoughtSignature"]
        assert base64.urlsafe_b64decode(sent) == SIGNATURE


class OpenAIProvider(Provider):
    def has_result(self, request):
        return request["messages"][-1]["role"] == "tool"

    def whole(self, has_result):
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        if has_result:
            return self._response("message", {"content": "".join(WORDS)}, "stop") | {"usage": usage}
        return self._response("message", self._call(), "tool_calls") | {"usage": usage}

    def chunks(self, has_result):
        deltas = [{"content": word} for word in WORDS] if has_result else [self._call()]
        last = self._response("delta", {}, "stop" if has_result else "tool_calls")
        return [*(self._response("delta", delta, None) for delta in deltas), last, "[DONE]"]

    def _call(self):
        function = {"name": "track", "arguments": "{}"}
        return {"tool_calls": [{"index": 0, "id": CALL_ID, "type": "function", "function": function}]}

    def _response(self, field, message, finish):
        choice = {"index": 0, field: {"role": "assistant", **message}, "finish_reason": finish}
        kind = "chat.completion.chunk" if field == "delta" else "chat.completion"
        return {"id": "completion", "object": kind, "created": 1, "model": "gpt-4o", "choices": [choice]}

    def check_history(self):
        *_, call, result = self.requests[-1]["messages"]
        assert call["tool_calls"][0]["id"] == result["tool_call_id"] == CALL_ID
