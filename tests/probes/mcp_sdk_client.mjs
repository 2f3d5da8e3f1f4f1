// Calls tools through `sandrun`, with the official SDK. Usage: node mcp_sdk_client.mjs legacy|auto TOOL,... ARGUMENT...
import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [mode, toolNames, ...args] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode }, capabilities: { elicitation: {} } });
client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: {} }));
await client.connect(new StdioClientTransport({ command: "sandrun", args, env: process.env }));
console.log((await client.listTools()).tools.map((tool) => tool.name).join());
for (const name of toolNames.split(",")) {
  console.log((await client.callTool({ name, arguments: { region: "Zürich" } })).content[0].text);
}
await client.close();
