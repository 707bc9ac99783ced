// The clinician's verdict on one card. The card has the class `unsaved` while it differs from the stored one.
import { haveSameLabels, joinNames, showHeadline } from "./answer.js";
import { fetchJson } from "./client.js";
import { showMessage } from "./dom.js";

export function bindFeedback(card, model, answer) {
  const [button, output, noneCheckbox] = [".save", "output", ".none input"].map((selector) => card.querySelector(selector));
  const checkboxes = [...card.querySelectorAll("[name=label]")];
  const assessAllCheckbox = card.querySelector(".assess-all input");
  const referenceInput = card.querySelector(".reference input");
  let storedLabels = null;
  let storedContext;
  let pendingCount = 0;
  let isStoreUncertain = false; // A request that failed may still have been stored.
  let lastRequest = Promise.resolve();

  /** Return the ticked label ids, or null if nothing is ticked. */
  function getVerdict() {
    const labels = checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value);
    return labels.length || noneCheckbox.checked ? labels : null;
  }

  /** Return the other fields of the feedback. Viewing a label that has no score does not rule it out. */
  const getContext = () => ({
    assessed: [...Object.keys(answer.scores), ...(assessAllCheckbox.checked ? answer.not_assessed : [])],
    reference: referenceInput.value.trim(),
  });

  function showStatus(className, text) {
    output.className = className;
    showMessage(output, text);
  }

  function updateStatus() {
    const verdict = getVerdict();
    const isUnchanged = verdict && storedLabels ? haveSameLabels(verdict, storedLabels) : verdict === storedLabels;
    const hasNewContext = storedContext && JSON.stringify(getContext()) !== JSON.stringify(storedContext);
    const isSaved = isUnchanged && !hasNewContext && !pendingCount && !isStoreUncertain;
    card.classList.toggle("unsaved", !isSaved);
    if (!verdict || answer.needs_review) button.textContent = "Save verdict";
    else button.textContent = haveSameLabels(verdict, answer.labels) ? "Confirm" : "Save correction";
    if (pendingCount) showStatus("unsaved", "saving…");
    else if (isSaved) showStatus("saved", verdict && "saved");
    else showStatus("unsaved", `not saved: ${verdict ? joinNames(model, verdict) || "none of these" : "nothing is ticked"}`);
  }

  /** Send `feedback`. If the server reports that it contradicts itself, ask before sending it again. */
  async function sendFeedback(feedback) {
    try {
      await fetchJson(`v1/models/${model.name}:feedback`, { body: JSON.stringify(feedback) });
    } catch (error) {
      if (error.status !== 409 || feedback.on_contradiction === "accept") throw error;
      error.message = "these findings contradict each other";
      if (!confirm(`These findings contradict each other: ${joinNames(model, feedback.labels)}. Save them anyway?`)) throw error;
      await sendFeedback({ ...feedback, on_contradiction: "accept" });
    }
  }

  async function saveVerdict(labels, context) {
    let failure;
    try {
      await sendFeedback({ id: answer.id, labels, ...context, on_contradiction: "reject" });
      storedLabels = labels;
      storedContext = context;
      isStoreUncertain = false;
      showHeadline(card, model, answer, labels);
    } catch (error) {
      failure = error;
      isStoreUncertain ||= !(error.status < 500);
    }
    pendingCount -= 1;
    updateStatus();
    if (failure && !pendingCount) showStatus("failed", `not saved: ${failure.message}`);
  }

  card.querySelector(".answer").oninput = ({ target }) => {
    if (target === referenceInput) card.querySelector(".patient-id").textContent = target.value.trim();
    if (target === noneCheckbox) for (const checkbox of checkboxes) checkbox.checked = false;
    if (checkboxes.includes(target)) noneCheckbox.checked = false;
    updateStatus();
  };
  button.onclick = () => {
    const verdict = getVerdict();
    if (!verdict) return showStatus("unsaved", "tick what you see first");
    pendingCount += 1;
    updateStatus();
    const context = getContext();
    // Requests are sent one at a time, so that the last one is stored.
    lastRequest = lastRequest.then(() => saveVerdict(verdict, context));
  };
  updateStatus();
}
