// A conversation through /v1/chat/completions. Stop closes the connection, as any client may.

import { get, stream } from "./api.js";
import { byId, element, setText } from "./dom.js";
import { count, duration } from "./format.js";

const USUAL = [
  "temperature",
  "max_tokens",
  "top_p",
  "top_k",
  "min_p",
  "repetition_penalty",
  "seed",
];
const PAINT_MS = 50; // A layout for every token would slow a model on the same machine.

let conversation = [];
let running = null; // The AbortController of the reply that is being written.
let settings = null;

function field({ name, about, whole, least, most }) {
  const input = element("input");
  Object.assign(input, { name, type: "number", step: whole ? 1 : "any", title: about });
  if (Number.isSafeInteger(Math.round(most))) Object.assign(input, { min: least, max: most });
  return element("label", "", name, input);
}

async function addSettings() {
  const all = await get("dashboard/settings");
  const usual = USUAL.map((name) => all.find((each) => each.name === name));
  byId("usual-settings").replaceChildren(...usual.map(field));
  byId("other-settings").replaceChildren(...all.filter((each) => !usual.includes(each)).map(field));
}

export function openChat() {
  settings ??= addSettings().catch((error) => {
    settings = null;
    setText(byId("usual-settings"), `The settings did not load. ${error.message}`);
  });
  byId("prompt").focus();
}

function request(asked) {
  const system = byId("system").value.trim();
  const chosen = [...new FormData(byId("settings"))].filter(([, value]) => value !== "");
  return {
    ...Object.fromEntries(chosen.map(([name, value]) => [name, Number(value)])),
    messages: [...(system ? [{ role: "system", content: system }] : []), ...conversation, asked],
    stream: true,
    stream_options: { include_usage: true },
  };
}

/** Follows the end of the conversation, unless the reader has scrolled away from it. */
function keepingUp(change) {
  const log = byId("messages");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

class Reply {
  content = "";
  reasoning = "";
  #timer = null;

  constructor() {
    this.parts = [element("p", "quiet"), element("p", "content"), element("p", "note quiet", "…")];
    this.article = element("article", "assistant", ...this.parts);
    this.article.ariaBusy = "true";
  }

  add(delta) {
    this.reasoning += delta.reasoning_content ?? "";
    this.content += delta.content ?? "";
    this.#timer ??= setTimeout(() => this.#paint(), PAINT_MS);
  }

  end(note, tone) {
    this.#paint();
    keepingUp(() => setText(this.parts[2], note));
    this.parts[2].className = `note ${tone}`;
    this.article.ariaBusy = "false";
  }

  #paint() {
    clearTimeout(this.#timer);
    this.#timer = null;
    keepingUp(() => {
      setText(this.parts[0], this.reasoning);
      setText(this.parts[1], this.content);
    });
  }
}

/** Returns how the reply ended. */
async function receive(body, reply, signal) {
  const started = performance.now();
  let reason, usage;
  for await (const chunk of stream("v1/chat/completions", body, signal)) {
    const [choice] = chunk.choices;
    reply.add(choice?.delta ?? {});
    reason = choice?.eos_reason === "loop_detected" ? "loop" : (choice?.finish_reason ?? reason);
    usage = chunk.usage ?? usage;
  }
  if (!reason || !usage) throw new Error("The connection closed before the reply ended.");
  const seconds = (performance.now() - started) / 1000;
  return `${reason} · ${count(usage.completion_tokens)} tokens in ${duration(seconds)}`;
}

function setRunning(controller) {
  const stopHadFocus = document.activeElement === byId("stop");
  running = controller;
  byId("send").disabled = Boolean(running);
  byId("stop").disabled = !running;
  if (running || stopHadFocus) byId("prompt").focus();
}

async function send() {
  const asked = { role: "user", content: byId("prompt").value };
  if (running || !asked.content.trim()) return;
  if (byId("other-settings").querySelector(":invalid")) byId("more-settings").open = true;
  if (!byId("settings").reportValidity()) return;

  const [reply, log, earlier] = [new Reply(), byId("messages"), conversation];
  log.append(element("article", "user", element("p", "", asked.content)), reply.article);
  log.scrollTop = log.scrollHeight;
  byId("prompt").value = "";
  setRunning(new AbortController());
  try {
    reply.end(await receive(request(asked), reply, running.signal), "quiet");
  } catch (error) {
    if (running.signal.aborted) reply.end("stopped", "quiet");
    else reply.end(error.message, "bad");
  }
  if (reply.content) earlier.push(asked, { role: "assistant", content: reply.content });
  else if (earlier === conversation) byId("prompt").value ||= asked.content; // To try again.
  setRunning(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("chat-page").addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  conversation = [];
  byId("messages").replaceChildren();
  byId("prompt").focus();
});
