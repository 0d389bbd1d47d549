// Which of our loaders stands in for each stock one, and with which settings.

import { effectiveValues } from "./graph.js";
import { fetchReport, UNQUANTIZED } from "./reports.js";

/** `files` are the old node's file widgets, and `cast` is the one with which it turns 16-bit weights into FP8. */
export const RULES = new Map([
  ["UNETLoader", { type: "QuantLoaderModel", files: ["unet_name"], cast: "weight_dtype" }],
  ["CheckpointLoaderSimple", { type: "QuantLoaderCheckpoint", files: ["ckpt_name"] }],
  ["CLIPLoader", { type: "QuantLoaderTextEncoder", files: ["clip_name"] }],
  [
    "DualCLIPLoader",
    { type: "QuantLoaderTextEncoder", files: ["clip_name1", "clip_name2"], renamed: { clip_name1: "clip_name" } },
  ],
  ["WanVideoModelLoader", { type: "QuantLoaderWanVideoModel", files: ["model"], cast: "quantization" }],
]);

const CAST_FORMAT = "fp8-tensor"; // The size of the stock cast, and the FP8 that the most cards have a kernel for.

export const newName = (rule, name) => rule.renamed?.[name] ?? name;

function refusal(node, rule, replacement, values) {
  for (const file of rule.files.map((name) => values[name])) {
    if (/\.gguf$/i.test(file)) return `${file} is a GGUF file, which only its own loader reads.`;
    if (/\.(ckpt|pt2?|pth|bin|pkl)$/i.test(file)) return `${file} is not a safetensors file.`;
  }
  const names = replacement.inputs.map((input) => input.name);
  const lost = node.inputs.find((input) => input.link != null && !names.includes(newName(rule, input.name)));
  if (lost) return `The new loader has no ${lost.name}, so that link would be lost. Disconnect it first.`;
}

/** The stock cast does nothing to a file that is FP8 already, whereas `quantize` would round it a second time. */
async function castSettings(rule, values) {
  if (!String(values[rule.cast]).startsWith("fp8")) return {};
  const [file] = rule.files;
  const { report } = await fetchReport(rule.type, { [file]: values[file] });
  if (!report) {
    const remark = `Its file could not be read. If it is a 16-bit one, set quantize to ${CAST_FORMAT} to load it as FP8.`;
    return { remark };
  }
  if (Object.keys(report.formats).some((format) => format !== UNQUANTIZED)) return {};
  return { settings: { quantize: CAST_FORMAT }, remark: `${rule.cast} became quantize = ${CAST_FORMAT}.` };
}

/** Resolves to `{node, refused}`, or to `{node, rule, replacement, settings, remark}`. */
export async function planSwap(node) {
  const rule = RULES.get(node.type);
  const replacement = LiteGraph.createNode(rule.type); // Never added: it only gives the defaults and the slots.
  const values = effectiveValues(node);
  const refused = refusal(node, rule, replacement, values);
  return refused ? { node, refused } : { node, rule, replacement, ...(await castSettings(rule, values)) };
}
