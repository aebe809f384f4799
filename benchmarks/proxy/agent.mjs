// An agent on @a2a-js/sdk with 20 slots, on JSON-RPC and REST at 1.0 and 0.3. Run it as: node agent.mjs PORT
// A message that is a number takes that many seconds, give or take a half.
import { AgentCard, Task, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { agentCardHandler, jsonRpcHandler, restHandler, UserBuilder } from "@a2a-js/sdk/server/express";
import express from "express";
import { setTimeout as sleep } from "node:timers/promises";

const port = Number(process.argv[2]);
const waiters = [];
const running = new Map();
let free = 20;

async function inSlot(work) {
  if (free) free--;
  else await new Promise((resolve) => waiters.push(resolve));
  await work().catch(() => {});
  if (waiters.length) waiters.shift()();
  else free++;
}

function report(bus, taskId, contextId, state) {
  const status = { state: `TASK_STATE_${state}`, timestamp: new Date().toISOString() };
  bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON({ taskId, contextId, status })));
}

const executor = {
  async execute({ taskId, contextId, task, userMessage }, bus) {
    const cancel = new AbortController();
    running.set(taskId, { cancel, contextId });
    const status = { state: "TASK_STATE_WORKING" };
    bus.publish(AgentEvent.task(task ?? Task.fromJSON({ id: taskId, contextId, status })));
    const seconds = Number(userMessage.parts[0]?.content?.value) || 0;
    await inSlot(() => sleep(1000 * seconds * (0.5 + Math.random()), null, { signal: cancel.signal }));
    running.delete(taskId);
    if (!cancel.signal.aborted) report(bus, taskId, contextId, "COMPLETED");
    bus.finished();
  },
  async cancelTask(taskId, bus) {
    const { cancel, contextId } = running.get(taskId) ?? {};
    cancel?.abort();
    report(bus, taskId, contextId, "CANCELED");
  },
};

const card = AgentCard.fromJSON({
  name: "Sleeper",
  description: "Waits for as long as it is told.",
  version: "1.0.0",
  capabilities: { streaming: true },
  defaultInputModes: ["text/plain"],
  defaultOutputModes: ["text/plain"],
  skills: [{ id: "sleep", name: "Sleep", description: "Waits.", tags: ["test"] }],
  supportedInterfaces: ["1.0", "0.3"].flatMap((protocolVersion) => [
    { url: `http://localhost:${port}/`, protocolBinding: "JSONRPC", protocolVersion },
    { url: `http://localhost:${port}/rest`, protocolBinding: "HTTP+JSON", protocolVersion },
  ]),
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
const legacyCompat = { enabled: true };
const options = { requestHandler, userBuilder: UserBuilder.noAuthentication, legacyCompat };

express()
  .use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler, legacyCompat }))
  .use("/rest", restHandler(options))
  .use("/", jsonRpcHandler(options))
  .listen(port, "127.0.0.1");
