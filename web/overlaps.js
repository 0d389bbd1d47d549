// A node with a card is taller than the loader that it replaced. A swap moves nothing, so making room is a step of its own.

import { app } from "../../scripts/app.js";
import { hasPanel } from "./panels.js";

export const MAKE_ROOM = "Move covered nodes down";

const GAP = 40;

const isGroup = (item) => item instanceof LiteGraph.LGraphGroup;

function box(item) {
  const [[left, y], [width, height]] = [item.pos, item.size];
  const top = isGroup(item) ? y : y - LiteGraph.NODE_TITLE_HEIGHT;
  return { item, left, right: left + width, top, bottom: item.flags?.collapsed ? y : y + height };
}

const sameColumn = (one, other) => one.left < other.right && other.left < one.right;

const boxes = (graph) => [...graph.nodes, ...graph.groups].map(box);

function covered(node) {
  const own = box(node);
  return boxes(node.graph).filter((other) => sameColumn(own, other) && own.top < other.top && other.top < own.bottom);
}

/** Opens a band under the node. Its column widens to take in whatever it touches, so that nothing new is covered. */
function pushDown(node) {
  const own = box(node);
  const line = Math.min(...covered(node).map(({ top }) => top));
  if (line === Infinity) return;
  const shift = own.bottom + GAP - line;
  const holdsNode = (other) => isGroup(other.item) && other.top <= own.top && other.bottom > own.top;
  const rest = new Set(boxes(node.graph).filter((other) => other.top >= line || holdsNode(other)));
  const column = { ...own };
  for (let next; (next = [...rest].find((other) => sameColumn(column, other))); ) {
    rest.delete(next);
    column.left = Math.min(column.left, next.left);
    column.right = Math.max(column.right, next.right);
    const { item } = next;
    if (next.top >= line) item.pos = [item.pos[0], item.pos[1] + shift];
    else item.size = [item.size[0], Math.max(next.bottom + shift, own.bottom + GAP / 2) - next.top];
  }
}

const nodesWithPanels = () => app.canvas.graph.nodes.filter(hasPanel);

export const needsRoom = () => nodesWithPanels().some((node) => covered(node).length);

export function makeRoom() {
  for (const node of nodesWithPanels().sort((one, other) => one.pos[1] - other.pos[1])) pushDown(node);
  app.canvas.setDirty(true, true);
  app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();
}
