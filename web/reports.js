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

/** Calls `action` after each of the page's requests to a route of ComfyUI's, for what has no event of its own. */
export function afterRequestTo(route, action) {
  const observer = new PerformanceObserver((requests) => {
    if (requests.getEntries().some(({ name }) => name.endsWith(route))) action();
  });
  observer.observe({ type: "resource" });
}

/** Forgets the last runs after Unload Models, then calls `action`. */
export const afterUnloading = (action) => afterRequestTo("/free", () => post("forget", {}).then(action, action));
