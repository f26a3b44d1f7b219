// A button that sends the chosen file to the kernel.

/** @type {(context: { model: any, el: HTMLElement }) => void} */
function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file" });
  const button = Object.assign(document.createElement("button"), {
    className: "jupyter-widgets jupyter-button widget-button",
    textContent: model.get("description"),
    title: model.get("tooltip"),
  });
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", async () => {
    const file = input.files?.[0];
    if (file) model.send({ name: file.name }, undefined, [await file.arrayBuffer()]);
    input.value = ""; // or the same file could not be chosen twice
  });
  el.append(button);
}

export default { render };
