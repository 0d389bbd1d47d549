// A node with a panel is larger than the loader that it replaced, so its neighbours have to give way.

import { app } from "../../scripts/app.js";
import { hasPanel, panelOf } from "./panel.js";

export const MAKE_ROOM = "Move covered nodes down";

const GAP = 30;
const [X, Y] = [0, 1];
// A panel of a few rows with an amber box, and the footers that Nodes 2.0 gives a node whose file is missing.
const PANEL_ROOM = 220;

const isGroup = (item) => item instanceof LiteGraph.LGraphGroup;

/** In Nodes 2.0 a node's own size is only the least that it may be. */
function drawnSize(item) {
  const isShown = LiteGraph.vueNodesMode && item instanceof LiteGraph.LGraphNode && item.graph === app.canvas.graph;
  const element = isShown && document.querySelector(`.lg-node[data-node-id="${CSS.escape(item.id)}"]`);
  return element ? [item.size[X], element.offsetHeight - LiteGraph.NODE_TITLE_HEIGHT] : item.size;
}

/** `start` and `end` are corners, with a node's title bar inside. */
function box(item, size = drawnSize(item)) {
  const [x, y] = item.pos;
  const top = item instanceof LiteGraph.LGraphNode ? y - LiteGraph.NODE_TITLE_HEIGHT : y;
  return { item, start: [x, top], end: [x + size[X], item.flags?.collapsed ? y : y + size[Y]] };
}

const meet = (one, other, axis) => one.start[axis] < other.end[axis] && other.start[axis] < one.end[axis];

const holds = (group, own) =>
  isGroup(group.item) && [X, Y].every((axis) => group.start[axis] <= own.start[axis] && own.start[axis] < group.end[axis]);

function neighbours({ item }) {
  const { nodes, groups, inputNode, outputNode } = item.graph;
  return [...nodes, ...groups, inputNode, outputNode].filter((each) => each && each !== item).map((each) => box(each));
}

/** Where along `axis` the first thing lies that `own` could run into: what starts after `from`, or its group's edge. */
function firstObstacle(own, axis, from) {
  const others = neighbours(own);
  const ahead = others.filter((other) => meet(own, other, 1 - axis) && other.start[axis] > from);
  const groupEdges = others.filter((other) => holds(other, own)).map(({ end }) => end[axis]);
  return Math.min(...ahead.map(({ start }) => start[axis]), ...groupEdges);
}

/** Opens a band beyond `own`. Its lane widens to take in whatever it touches, so that nothing new is covered. */
function push(own, axis, from) {
  const line = firstObstacle(own, axis, from);
  if (line >= own.end[axis]) return;
  const across = 1 - axis;
  const shifted = (pair) => [X, Y].map((at) => pair[at] + (at === axis ? own.end[axis] + GAP - line : 0));
  const givesWay = (other) => other.start[axis] >= line || (isGroup(other.item) && other.end[axis] >= line);
  const rest = new Set(neighbours(own).filter(givesWay));
  const lane = { start: [...own.start], end: [...own.end] };
  for (let next; (next = [...rest].find((other) => meet(lane, other, across))); ) {
    rest.delete(next);
    lane.start[across] = Math.min(lane.start[across], next.start[across]);
    lane.end[across] = Math.max(lane.end[across], next.end[across]);
    if (next.start[axis] >= line) next.item.pos = shifted(next.item.pos);
    else next.item.size = shifted(next.item.size);
  }
}

const pushDown = (own) => push(own, Y, own.start[Y]);

const fromTheTop = (one, other) => one.pos[Y] - other.pos[Y];

/** `oldSizes` maps each new node to the size of the one it replaced. No panel is drawn yet, so it gets room. */
export function makeRoomForPanels(oldSizes) {
  const nodes = [...oldSizes.keys()].filter((node) => !node.flags.collapsed).sort(fromTheTop);
  for (const node of nodes) {
    const [width, height] = oldSizes.get(node);
    push(box(node, [node.size[X], height]), X, node.pos[X] + width / 2);
  }
  for (const node of nodes) {
    pushDown(box(node, [node.size[X], node.computeSize()[Y] - panelOf(node).height + PANEL_ROOM]));
  }
  app.canvas.setDirty(true, true);
}

const nodesWithPanels = () => app.canvas.graph.nodes.filter(hasPanel);

export const needsRoom = () =>
  nodesWithPanels()
    .map((node) => box(node))
    .some((own) => firstObstacle(own, Y, own.start[Y]) < own.end[Y]);

export function makeRoom() {
  for (const node of nodesWithPanels().sort(fromTheTop)) pushDown(box(node));
  app.canvas.setDirty(true, true);
  app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();
}
