// An MCP server on the official SDK. Usage: node mcp_sdk_server.mjs stdio|http [reject]
// With `reject` it serves only revision 2026-07-28. Over HTTP it prints its port.
import { appendFileSync } from "node:fs";
import { createServer } from "node:http";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { McpServer, createMcpHandler, inputRequired } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

const [transport, legacy] = process.argv.slice(2);

function createMcpServer() {
  const server = new McpServer({ name: "test", version: "1" }, { instructions: "Be brief." });
  const inputSchema = z.object({ region: z.string().meta({ "x-mcp-header": "Region" }) });
  for (const name of ["read", "delete", "confirm"]) {
    server.registerTool(name, { inputSchema, _meta: { "example.com/group": "a" } }, ({ region }, context) => {
      if (name === "confirm" && !context.mcpReq.inputResponses) {
        const requestedSchema = { type: "object", properties: {} };
        return inputRequired({ inputRequests: { ok: inputRequired.elicit({ message: "Sure?", requestedSchema }) } });
      }
      appendFileSync("calls.log", `${name}\n`);
      return { content: [{ type: "text", text: `${name} ${region}` }] };
    });
  }
  return server;
}

if (transport === "stdio") {
  serveStdio(createMcpServer, { legacy });
} else {
  const server = createServer(toNodeHandler(createMcpHandler(createMcpServer, { legacy })));
  server.listen(0, "127.0.0.1", () => console.log(server.address().port));
}
