import { api } from "../../scripts/api.js";

export const UNQUANTIZED = "unquantized";

/** Resolves to `{report, loaded}` or `{error: {cause, remedy}}`, and never rejects. */
export async function fetchReport(node, inputs) {
  try {
    const response = await api.fetchApi("/quantloader/report", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ node, inputs }),
    });
    return await response.json();
  } catch {
    return { error: { cause: "ComfyUI sent no report.", remedy: "Check that it is still running, and see its log." } };
  }
}
