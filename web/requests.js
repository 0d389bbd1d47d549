// Asking the server.

import { api } from "../../scripts/api.js";

/** Resolves to the endpoint's answer or to `{error: {cause, remedy}}`, and never rejects. */
export async function ask(endpoint, body = {}) {
  try {
    const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    return await (await api.fetchApi(`/quantloader/${endpoint}`, request)).json();
  } catch {
    return { error: { cause: "ComfyUI did not answer.", remedy: "Check that it is still running, and see its log." } };
  }
}

/** Forgets the loaders' last runs after Unload Models, then calls `action`. ComfyUI has no event for it. */
export function afterUnloading(action) {
  const observer = new PerformanceObserver((requests) => {
    if (requests.getEntries().some(({ name }) => name.endsWith("/free"))) ask("forget").then(action);
  });
  observer.observe({ type: "resource" });
}
