// Which of our loaders stands in for each other one, and with which settings.

import { effectiveValues, hostsOf, linkInto } from "./graph.js";
import { ask } from "./requests.js";
import { UNQUANTIZED } from "./summary.js";

const CAST_FORMAT = "fp8-tensor"; // The size of the stock cast, and the FP8 that the most GPUs have a kernel for.

const isFp8 = (dtype) => String(dtype).startsWith("fp8");

/** KJNodes' settings that ours lack: when each is off, and what a user can do about one that is on. */
const KJ_SETTINGS = {
  weight_dtype: { isOff: (value) => value === "default" || isFp8(value), remedy: "Set it to default" },
  compute_dtype: {
    isOff: (value) => value === "default",
    remedy: "Set it to default, and add a ModelComputeDtype node",
  },
  patch_cublaslinear: { isOff: (value) => value === false, remedy: "Turn it off" },
  sage_attention: {
    isOff: (value) => value === "disabled" || value === false,
    remedy: "Disable it, and add a Patch Sage Attention KJ node",
  },
  enable_fp16_accumulation: {
    isOff: (value) => value === false,
    remedy: "Turn it off, and add a Model Patch Torch Settings node",
  },
};

const model = { type: "QuantLoaderModel", files: ["unet_name"], cast: "weight_dtype" };
const gguf = { type: "QuantLoaderModel", files: ["unet_name"] }; // Its other settings tune a decoding that ours spares.
const checkpoint = { type: "QuantLoaderCheckpoint", files: ["ckpt_name"] };
const encoders = (files, fixed) => ({
  type: "QuantLoaderTextEncoder",
  files,
  renamed: { [files[0]]: "clip_name" },
  fixed,
});

/**
 * `files`: the old node's file widgets. `cast`: the one with which it turns 16-bit weights into FP8.
 * `renamed`: our names for its inputs. `fixed`: our settings for what it has built in. `lacking`: as in KJ_SETTINGS.
 */
export const RULES = new Map([
  ["UNETLoader", model],
  ["UnetLoaderGGUF", gguf],
  ["UnetLoaderGGUFAdvanced", gguf],
  ["CheckpointLoaderSimple", checkpoint],
  ["CLIPLoader", encoders(["clip_name"])],
  ["DualCLIPLoader", encoders(["clip_name1", "clip_name2"])],
  ["TripleCLIPLoader", encoders(["clip_name1", "clip_name2", "clip_name3"], { type: "sd3" })],
  ["QuadrupleCLIPLoader", encoders(["clip_name1", "clip_name2", "clip_name3", "clip_name4"], { type: "hidream" })],
  ["LTXAVTextEncoderLoader", encoders(["text_encoder", "ckpt_name"], { type: "ltxv" })],
  ["WanVideoModelLoader", { type: "QuantLoaderWanVideoModel", files: ["model"], cast: "quantization" }],
  [
    "DiffusionModelLoaderKJ",
    { ...model, files: ["model_name"], renamed: { model_name: "unet_name" }, lacking: KJ_SETTINGS },
  ],
  ["CheckpointLoaderKJ", { ...checkpoint, cast: "weight_dtype", lacking: KJ_SETTINGS }],
]);

export const newName = (rule, name) => (name === rule.cast ? "quantize" : (rule.renamed?.[name] ?? name));

/**
 * The subgraph inputs that lead to the node's widget, from the innermost out, and the widgets that hold its value.
 * Null if no subgraph shows it, or if a link feeds it from outside.
 */
function exposure(node, name) {
  const widget = node.widgets?.find((each) => each.name === name);
  const link = widget && linkInto(node, widget);
  if (!link?.originIsIoNode) return null;
  const found = { inputs: [{ graph: node.graph, input: node.graph.inputs[link.origin_slot] }], widgets: [] };
  for (const host of hostsOf(node.graph)) {
    const promoted = host.getWidgetFromSlot(host.inputs[link.origin_slot]);
    if (!promoted) continue;
    found.widgets.push(promoted);
    if (!linkInto(host, promoted)) continue;
    const outer = exposure(host, promoted.name);
    if (!outer) return null;
    found.inputs.push(...outer.inputs);
    found.widgets.push(...outer.widgets);
  }
  return found;
}

/** An input can change its meaning only if all that it feeds is being replaced, and comes to the same `quantize`. */
export function refuseIfShared(plan, _, plans) {
  if (!plan.exposed) return plan;
  const [innermost, ...outer] = plan.exposed.inputs.map(({ input }) => input);
  const alike = plans.filter(
    (other) => other.exposed?.inputs[0].input === innermost && other.settings.quantize === plan.settings.quantize,
  );
  if (alike.length === innermost.linkIds.length && outer.every(({ linkIds }) => linkIds.length === 1)) return plan;
  const refused = `Its subgraph's ${plan.rule.cast} also feeds a node that would not follow. Disconnect it first.`;
  return { node: plan.node, refused };
}

function refusal({ node, rule, replacement, exposed }, values) {
  for (const file of rule.files.map((name) => values[name])) {
    if (/\.(ckpt|pt2?|pth|bin|pkl)$/i.test(file)) return `${file} is not a safetensors file.`;
  }
  const names = replacement.inputs.map((input) => input.name);
  const keepsLink = ({ name }) => (name === rule.cast ? exposed : names.includes(newName(rule, name)));
  const lost = node.inputs.find((input) => input.link != null && !keepsLink(input));
  if (lost) return `The new loader has no ${lost.name}, so that link would be lost. Disconnect it first.`;
  if (exposed && values[rule.cast] === undefined) {
    return `The copies of its subgraph differ in ${rule.cast}. Give them the same one first.`;
  }
  for (const [name, { isOff, remedy }] of Object.entries(rule.lacking ?? {})) {
    if (name in values && !isOff(values[name])) {
      return `The new loader has no equal of ${name} = ${values[name]}. ${remedy}, then replace it.`;
    }
  }
}

/** The stock cast does nothing to a file that is FP8 already, whereas `quantize` would round it a second time. */
async function quantizing(rule, values) {
  if (!isFp8(values[rule.cast])) return { quantize: "none" };
  const [file] = rule.files;
  const { report } = await ask("report", { node: rule.type, inputs: { [newName(rule, file)]: values[file] } });
  if (!report) {
    const remark = `Its file could not be read. If it is a 16-bit one, set quantize to ${CAST_FORMAT} to load it as FP8.`;
    return { quantize: "none", remark };
  }
  if (Object.keys(report.formats).some((format) => format !== UNQUANTIZED)) return { quantize: "none" };
  return { quantize: CAST_FORMAT, remark: `${rule.cast} became quantize = ${CAST_FORMAT}.` };
}

/** Resolves to `{node, refused}`, or to `{node, rule, replacement, exposed, settings, remark}`. */
export async function planSwap(node) {
  const rule = RULES.get(node.type);
  const replacement = LiteGraph.createNode(rule.type); // Never added: it only gives the defaults and the slots.
  const plan = { node, rule, replacement, exposed: exposure(node, rule.cast) };
  const values = effectiveValues(node);
  const refused = refusal(plan, values);
  if (refused) return { node, refused };
  const { quantize, remark } = await quantizing(rule, values);
  return { ...plan, settings: { ...rule.fixed, quantize }, remark };
}
