// A panel that shows what became of its node when that was last queued. The server keeps that, not the page.

import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { breakable, el } from "../dom.js";
import { allNodes, effectiveValues, promptIds, savedWidgets } from "../graph.js";
import { after, Panel } from "../panel.js";
import { panelOf } from "../panels.js";
import { post } from "../reports.js";

const WIDTH = 380;
const POLL_MS = 700;

document.head.append(el("link", { rel: "stylesheet", href: new URL("conversion.css", import.meta.url) }));

/** Resolves to the server's answer or to `{error}`, and never rejects. */
export async function ask(route, body) {
  try {
    return await (await post(route, body)).json();
  } catch {
    return { error: "ComfyUI did not answer. Check that it is still running, and see its log." };
  }
}

/** Lines break inside a word only if it is too long for one, and then after a separator. */
export const prose = (text) => text.split(/(\S{24,})/).flatMap((part, index) => (index % 2 ? breakable(part) : part));

export const line = (text, tag = "div") => el(tag, {}, prose(text));

export const button = (label, title, onclick) => el("button.button", { type: "button", title, onclick }, label);

function refreshRunPanels() {
  for (const node of allNodes()) if (panelOf(node) instanceof RunPanel) panelOf(node).refresh(true);
}

/** ComfyUI checks a workflow before it queues it. What it refuses then never reaches the history. */
function refusedRun(ids, inputs) {
  const faults = Object.values(app.lastNodeErrors ?? {});
  const fault = faults.find(({ dependent_outputs: outputs }) => outputs?.some((id) => ids.includes(String(id))));
  if (!fault?.errors?.length) return undefined;
  const [{ message, details }] = fault.errors;
  return { state: "refused", message: [fault.class_type, message, details].filter(Boolean).join(": "), inputs };
}

// A refusal has no event, and the front end has stored it only once this call has ended.
// An `await` here would name this pack in the stack of every such error.
const queuePrompt = app.queuePrompt;
app.queuePrompt = function (...values) {
  return Promise.resolve(queuePrompt.apply(this, values)).finally(() => app.lastNodeErrors && refreshRunPanels());
};

let live = {}; // What this page has heard of the running prompt, which the history will have only once it ends.

api.addEventListener("execution_start", ({ detail }) => {
  live = { prompt: detail.prompt_id, outputs: {} };
  refreshRunPanels();
});
api.addEventListener("executed", ({ detail }) => {
  if (detail.prompt_id === live.prompt) live.outputs[detail.node] = detail.output;
});
api.addEventListener("progress", ({ detail: { prompt_id: prompt, node, value, max } }) => {
  if (prompt !== live.prompt) live = { prompt, outputs: {} };
  const now = { share: value / max, time: performance.now() };
  const continues = live.progress?.node === node && live.progress.now.share <= now.share;
  live.progress = { node, first: continues ? live.progress.first : now, now };
});

function withNews(run) {
  if (run?.state !== "running" || run.prompt !== live.prompt) return run;
  if (live.outputs[run.id]) return { ...run, state: "finished", output: live.outputs[run.id] };
  return live.progress?.node === run.id ? { ...run, progress: live.progress } : run;
}

function progressRow({ first, now }) {
  const seconds = Math.round(((now.time - first.time) * (1 - now.share)) / (now.share - first.share) / 1000);
  const left = Number.isFinite(seconds) && `, ${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")} left`;
  const done = el("span.progress");
  done.style.width = `${100 * now.share}%`;
  return el("div.row", {}, el("div.bar", {}, done), el("span.size", {}, `${Math.floor(100 * now.share)}%`, left));
}

/** What to show of a run that gave no result. */
export function withoutResult({ state, message, progress }) {
  if (state === "running") return progress ? progressRow(progress) : el("div.dim", {}, "The workflow is running…");
  if (state === "failed") return line(message, "div.notice.error");
  const texts = {
    cancelled: "Cancelled before it finished.",
    "cancelled before": "Did not run, because the workflow was cancelled.",
    "failed before": `Did not run, because the workflow failed at ${message}.`,
    refused: `Did not run, because ComfyUI refused the workflow. Correct this, and run it again. ${message}`,
  };
  return line(texts[state], "div.notice.warning");
}

/** A subclass may fetch `facts(values, run)`, and has `draw({values, run, facts, isOutdated})`. */
export class RunPanel extends Panel {
  irrelevant = []; // Widgets that do not make a result outdated.
  viewState = {}; // Its `refusal` says why a button did not work, until anything else happens.

  constructor(node) {
    super(node, WIDTH);
    this.content.classList.add("ql-conversion");
    for (const widget of savedWidgets(node)) after(widget, "callback", () => this.refreshSoon());
    after(node, "onConnectionsChange", () => this.refreshSoon());
  }

  async facts() {
    return {};
  }

  /** What the facts depend on, besides the node's own widgets. */
  wiring() {
    return this.node.inputs.map((input) => input.link);
  }

  async update(force) {
    const values = effectiveValues(this.node);
    const key = JSON.stringify([values, this.wiring()]);
    const changed = key !== this.key;
    if (!changed && !force) return;
    this.key = key;
    this.viewState.refusal = null;
    if (!this.content.firstChild) this.say("Asking ComfyUI…");
    await this.follow((this.request = Symbol()), values, changed ? undefined : this.data?.facts);
  }

  /** Asks again for as long as the node's prompt runs. */
  async follow(request, values, facts) {
    if (request !== this.request || !allNodes().includes(this.node)) return;
    const place = { node: this.node.type, workflow: app.rootGraph.id, ids: promptIds(this.node) };
    const { run: recorded, error } = await ask("last_run", place);
    const isRunning = recorded?.state === "running";
    if (!facts || !isRunning) facts = await this.facts(values, recorded);
    if (request !== this.request) return;
    if (error) return this.say(error);
    const run = (!isRunning && refusedRun(place.ids, values)) || withNews(recorded);
    this.data = { values, run, facts, isOutdated: Boolean(run) && this.differs(values, run.inputs) };
    this.redraw();
    if (isRunning) setTimeout(() => this.follow(request, values, facts), POLL_MS);
  }

  /** A widget that was linked in that run, and is no longer, differs too. */
  differs(values, inputs) {
    const known = Object.keys(values).filter((name) => values[name] !== undefined);
    return known.some((name) => !this.irrelevant.includes(name) && values[name] !== inputs[name]);
  }

  redraw() {
    this.show([this.data, this.viewState], () => this.draw(this.data).flat().filter(Boolean));
  }

  view(changes) {
    Object.assign(this.viewState, changes);
    this.redraw();
  }
}
