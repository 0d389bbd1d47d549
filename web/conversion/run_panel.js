// A panel that shows what became of its node when that was last queued. The server keeps that, not the page.

import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { el, notice } from "../dom.js";
import { effectiveValues, placeOf } from "../graph.js";
import { after, Panel } from "../panel.js";
import { ask } from "../requests.js";
import { inputsChanged } from "./changes.js";

const WIDTH = 380;
const POLL_MS = 700;

/** ComfyUI checks a workflow before it queues it. What it refuses then never reaches the history. */
function refusedRun(ids, inputs) {
  const faults = Object.values(app.lastNodeErrors ?? {});
  const fault = faults.find(({ dependent_outputs: outputs }) => outputs?.some((id) => ids.includes(String(id))));
  if (!fault?.errors?.length) return undefined;
  const [{ message, details }] = fault.errors;
  return { state: "refused", message: [fault.class_type, message, details].filter(Boolean).join(": "), inputs };
}

let live = {}; // What this page has heard of the running prompt, which the history will have only once it ends.

api.addEventListener("execution_start", ({ detail }) => (live = { prompt: detail.prompt_id, outputs: {} }));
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
  if (state === "failed") return notice("error", message);
  const texts = {
    cancelled: "Cancelled before it finished.",
    "cancelled before": "Did not run, because the workflow was cancelled.",
    "failed before": `Did not run, because the workflow failed at ${message}.`,
    refused: `Did not run, because ComfyUI refused the workflow. Correct this, and run it again. ${message}`,
  };
  return notice("warning", texts[state]);
}

/** A subclass may fetch `facts(values, run)`, and has `draw({values, run, facts, isOutdated})`. */
export class RunPanel extends Panel {
  irrelevant = []; // Widgets that do not make a result outdated.
  viewState = {}; // Its `refusal` says why a button did not work, until anything else happens.

  constructor(node) {
    super(node, WIDTH);
    this.content.classList.add("ql-conversion");
    after(node, "onConnectionsChange", () => this.refreshSoon());
  }

  async facts() {
    return {};
  }

  /** What the panel depends on, besides the node's own widgets. */
  wiring() {
    return this.node.inputs.map((input) => input.link);
  }

  /** Whether the nodes that feed this one have changed in a way that makes the run outdated. */
  upstreamChanged(run) {
    return inputsChanged(run);
  }

  async update(force) {
    const values = effectiveValues(this.node);
    const key = JSON.stringify([values, this.wiring()]);
    const changed = key !== this.key || this.upstreamChanged(this.data?.run) !== this.data?.upstreamChanged;
    if (!changed && !force) return;
    this.key = key;
    this.viewState.refusal = null;
    if (!this.content.firstChild) this.say("Asking ComfyUI…");
    await this.follow((this.request = Symbol()), values, changed ? undefined : this.data?.facts);
  }

  /** Asks again for as long as the node's prompt runs. */
  async follow(request, values, facts) {
    if (request !== this.request || !this.isInOpenWorkflow) return;
    const place = { node: this.node.type, ...placeOf(this.node) };
    const { run: recorded, error } = await ask("last_run", place);
    const isRunning = recorded?.state === "running";
    const run = (!isRunning && refusedRun(place.ids, values)) || withNews(recorded);
    const isAsBefore = isRunning && run.state === this.data?.run?.state;
    if (!facts || !isAsBefore) facts = await this.facts(values, withNews(recorded));
    if (request !== this.request) return;
    if (error) return this.say(`${error.cause} ${error.remedy}`);
    const upstreamChanged = this.upstreamChanged(run);
    const isOutdated = Boolean(run) && (upstreamChanged || run.files_changed || this.differs(values, run.inputs));
    this.data = { values, run, facts, upstreamChanged, isOutdated };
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
