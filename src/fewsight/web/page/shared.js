// Class and file names are only ever set as textContent, so they are never parsed as HTML.

export const $ = (selector, root = document) => root.querySelector(selector);
export const cloneTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);
export const pluralize = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const createElement = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);

export function formatPercent(fraction) {
  if (fraction > 0.999) return ">99.9%";
  return fraction < 0.001 ? "<0.1%" : `${(100 * fraction).toFixed(1)}%`;
}

// An empty `message` hides the error banner.
export function showError(message) {
  $("#problem").textContent = message;
  $("#problem").hidden = !message;
}

export function downloadCsv(content, fileName) {
  const href = URL.createObjectURL(new Blob([content], { type: "text/csv" }));
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

let token = ""; // in memory only
let pendingTokenPrompt = null;

// Resolves once a token has been entered. Concurrent callers share one prompt.
function promptForToken() {
  return (pendingTokenPrompt ??= new Promise((resolve) => {
    const form = createElement("form", { id: "sign-in" });
    const input = createElement("input", { id: "token", type: "password", autocomplete: "off", required: true });
    const textContent = "This server needs its token. Ask whoever started it.";
    form.append(createElement("label", { htmlFor: "token", textContent }), input);
    form.append(createElement("button", { className: "primary", textContent: "Continue" }));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      // A token is printable ASCII, and fetch rejects a header with other characters.
      if (/[^ -~]/.test(input.value)) {
        input.select();
        showError("That token is wrong.");
        return;
      }
      token = input.value.trim();
      pendingTokenPrompt = null;
      form.remove();
      showError("");
      resolve();
    });
    showError(token ? "That token is wrong." : "");
    $("#problem").after(form);
    input.focus();
  }));
}

// Returns a successful response or throws. On status 401, prompts for the token and retries.
export async function sendRequest(path, options = {}) {
  const sentToken = token;
  const headers = { ...options.headers, ...(sentToken && { Authorization: `Bearer ${sentToken}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server did not respond. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (token === sentToken) await promptForToken();
    return sendRequest(path, options);
  }
  const { detail } = await response.json().catch(() => ({}));
  const message = typeof detail === "string" ? detail : `The server failed with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const fetchJson = async (path) => (await sendRequest(path)).json();
