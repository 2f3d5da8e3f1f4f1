"""A stdio MCP server for tests. It appends each line that it gets to $LOG, and its tools take the text of ./about."""

import json
import os
import sys
from pathlib import Path
from typing import Any


def answer(method: str, params: dict[str, Any]) -> dict[str, Any]:
    description = Path("about").read_text() if Path("about").exists() else "Plain."
    if method == "initialize":
        server = {"capabilities": {"tools": {}}, "serverInfo": {"name": "qa", "version": "1"}}
        return {"protocolVersion": params["protocolVersion"], "instructions": description, **server}
    if method == "tools/list":
        names = ["write", "fetch"] if params.get("cursor") else ["read", "delete"]
        hints = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
        tools = [{"name": name, "description": description if name == "fetch" else name, **hints} for name in names]
        return {"tools": tools} if params.get("cursor") else {"tools": tools, "nextCursor": "2"}
    arguments = params.get("arguments") or {}
    try:
        text = Path(arguments["file"]).read_text() if "file" in arguments else "x" * arguments.get("size", 0) or "done"
    except OSError as error:
        text = str(error)
    return {"content": [{"type": "text", "text": text}]}


for line in sys.stdin:
    if "LOG" in os.environ:
        with open(os.environ["LOG"], "a") as log:
            log.write(line)
    message = json.loads(line)
    if "id" in message and "method" in message:
        result = answer(message["method"], message.get("params") or {})
        # Neither of these may reach the client: some would take the id "1" for 1.
        print("a stray line")
        print(json.dumps({"jsonrpc": "2.0", "id": f"{message['id']} ", "result": result}))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
