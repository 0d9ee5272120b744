// The editor of a subject's metadata.

import { parseJson } from "../api.js";
import { createButton, h } from "../dom.js";
import { formatMetadataValue } from "../formatting.js";
import { createInput, markDraft } from "./forms.js";

/** Creates an editor with one row per metadata field. An unedited value keeps its JSON type. */
export function createMetadataEditor(metadata) {
  const rowReaders = new Set();
  const list = h("div.pairs");

  function addRow(name = "", original = "") {
    const nameInput = createInput({ value: name, "aria-label": "Detail's name", placeholder: "Name" });
    const valueInput = createInput({
      value: formatMetadataValue(original),
      "aria-label": "Detail's value",
      placeholder: "Value",
    });
    const initialText = valueInput.value;
    function readRow() {
      if (valueInput.value === initialText) return [nameInput.value, original];
      try {
        return [nameInput.value, typeof original === "string" ? valueInput.value : parseJson(valueInput.value)];
      } catch {
        return [nameInput.value, valueInput.value];
      }
    }
    const removeButton = createButton(
      "Remove",
      () => {
        rowReaders.delete(readRow);
        markDraft(row);
        row.remove();
      },
      "quiet",
    );
    const row = h("div", null, nameInput, valueInput, removeButton);
    rowReaders.add(readRow);
    list.append(row);
    return nameInput;
  }

  function getMetadata() {
    const pairs = [...rowReaders].map((readRow) => readRow()).filter(([name, text]) => name || text !== "");
    if (new Set(pairs.map(([name]) => name)).size < pairs.length) {
      throw new Error("two details have the same name");
    }
    return Object.fromEntries(pairs);
  }

  for (const pair of Object.entries(metadata)) addRow(...pair);
  const element = h(
    "fieldset",
    null,
    h("legend", null, "Details"),
    list,
    createButton("Add a detail", () => addRow().focus()),
  );
  return { element, getMetadata };
}
