// Replaces loaders by editing the workflow in its saved form. Node and link ids stay as they are, and with them
// everything that refers to one: reroutes, groups, a subgraph's inputs and its promoted widgets.

import { app } from "../../scripts/app.js";
import { counted } from "./dom.js";
import { allNodes, savedWidgets } from "./graph.js";
import { MAKE_ROOM } from "./overlaps.js";
import { newName, planSwap, RULES } from "./swap_rules.js";

const PACK_PROPERTIES = ["cnr_id", "aux_id", "ver"]; // They name the pack that the old node came from.

export const canSwap = (node) => RULES.has(node.type);

export const swappableNodes = () => allNodes().filter(canSwap);

const asJson = (item) => JSON.parse(JSON.stringify(item.serialize()));

function moveLinks(savedGraph, nodeId, newSlot) {
  for (const link of [...(savedGraph.links ?? []), ...(savedGraph.floatingLinks ?? [])]) {
    // The root graph saves a link as an array, and a subgraph as an object.
    const [target, slot] = Array.isArray(link) ? [3, 4] : ["target_id", "target_slot"];
    if (String(link[target]) === String(nodeId)) link[slot] = newSlot(link[slot]);
  }
}

function rewrite(workflow, { node, rule, replacement, settings }) {
  const savedGraph = workflow.definitions?.subgraphs?.find(({ id }) => id === node.graph.id) ?? workflow;
  const saved = savedGraph.nodes.find(({ id }) => String(id) === String(node.id));

  const values = Object.fromEntries(savedWidgets(node).map(({ name, value }) => [newName(rule, name), value]));
  for (const widget of savedWidgets(replacement)) {
    widget.value = settings?.[widget.name] ?? values[widget.name] ?? widget.value;
  }
  const fresh = asJson(replacement);

  const oldInputs = saved.inputs ?? [];
  const slots = oldInputs.map(({ name }) => fresh.inputs.findIndex((input) => input.name === newName(rule, name)));
  for (const [at, { link, label }] of oldInputs.entries()) {
    if (slots[at] >= 0) Object.assign(fresh.inputs[slots[at]], { link }, label && { label });
  }
  moveLinks(savedGraph, node.id, (slot) => Math.max(slots[slot], 0));

  const properties = { ...saved.properties };
  for (const name of PACK_PROPERTIES) delete properties[name];
  if (fresh.widgets_values_named) saved.widgets_values_named = fresh.widgets_values_named;
  Object.assign(saved, {
    type: fresh.type,
    inputs: fresh.inputs,
    widgets_values: fresh.widgets_values,
    size: [Math.max(saved.size[0], fresh.size[0]), fresh.size[1]],
    properties: { ...properties, ...fresh.properties },
  });
}

/** Loads the edited workflow as Redo would, so that one Undo brings the old one back and the view stays put. */
async function apply(plans) {
  const history = app.extensionManager.workflow.activeWorkflow.changeTracker;
  history.captureCanvasState();
  const workflow = asJson(app.rootGraph);
  for (const plan of plans) rewrite(workflow, plan);
  history.redoQueue.splice(0, Infinity, workflow);
  await history.redo();
  history.activeState = asJson(app.rootGraph); // Loading tidies a workflow, which must not count as a second step.
}

function tell(severity, summary, lines = []) {
  app.extensionManager.toast.add({ severity, summary, detail: lines.join("\n"), life: lines.length ? 15000 : 4000 });
}

export async function swap(nodes) {
  if (!nodes.length) return tell("info", "This workflow has no loader to replace");
  const opened = app.extensionManager.workflow.activeWorkflow;
  const planned = await Promise.all(nodes.map(planSwap));
  // While the server was answering, the user may have deleted a node or opened another workflow.
  if (opened !== app.extensionManager.workflow.activeWorkflow) return;
  const present = new Set(allNodes());
  const plans = planned.filter(({ node }) => present.has(node));

  const lines = (field) => plans.filter((plan) => plan[field]).map((plan) => `${plan.node.title}: ${plan[field]}`);
  const [remarks, refusals] = [lines("remark"), lines("refused")];
  const accepted = plans.filter((plan) => !plan.refused);
  if (accepted.length) {
    await apply(accepted);
    // The cards have not got their height yet, so it is too early to tell.
    const hint = `If a card now covers another node, right-click and choose "${MAKE_ROOM}".`;
    tell("success", `Replaced ${counted(accepted.length, "loader")}`, [...remarks, hint]);
  }
  if (refusals.length) tell("warn", `${counted(refusals.length, "loader")} cannot be replaced`, refusals);
}
