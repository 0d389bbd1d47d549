import { api } from "../../scripts/api.js";

export const UNQUANTIZED = "unquantized";

export const post = (route, body) =>
  api.fetchApi(`/quantloader/${route}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

/** Resolves to `{report, loaded}` or `{error: {cause, remedy}}`, and never rejects. Only a `place` has a last run. */
export async function fetchReport(node, inputs, place) {
  try {
    return await (await post("report", { node, inputs, place })).json();
  } catch {
    return { error: { cause: "ComfyUI sent no report.", remedy: "Check that it is still running, and see its log." } };
  }
}

/** Forgets the last runs after Unload Models, then calls `action`. ComfyUI has no event for it, only its request. */
export function afterUnloading(action) {
  const observer = new PerformanceObserver((requests) => {
    if (requests.getEntries().some(({ name }) => name.endsWith("/free"))) post("forget", {}).then(action, action);
  });
  observer.observe({ type: "resource" });
}
