"use strict";

const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const body = header.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
    const [x, y] = [a.dataset.sort, b.dataset.sort];
    // Cells without a value sort last in both directions.
    if (x === "" || y === "") return (x === "") - (y === "");
    return direction * (x && y ? x - y : collator.compare(a.textContent, b.textContent));
  });
  body.append(...rows);
}

// Each case is stored in a <template>, whose images the browser does not decode.
function openCase(row) {
  const template = row && document.getElementById(row.dataset.case);
  if (!template) return;
  document.querySelector("tr[aria-current]")?.removeAttribute("aria-current");
  row.setAttribute("aria-current", "true");
  const detail = document.getElementById("detail");
  detail.replaceChildren(template.content.cloneNode(true));
  detail.hidden = false;
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("th button")) sortBy(target.parentNode);
  else openCase(target.closest("tr[data-case]"));
});

document.addEventListener("keydown", (event) => {
  if (!event.target.matches("tr[data-case]")) return;
  const { target } = event;
  const row = { ArrowDown: target.nextElementSibling, ArrowUp: target.previousElementSibling, Enter: target }[event.key];
  if (!row) return;
  event.preventDefault();
  row.focus();
  openCase(row);
});

document.addEventListener("input", ({ target }) => {
  if (target.matches(".switch")) target.closest(".view").classList.toggle("no-overlay", !target.checked);
  if (target.matches(".stack input")) {
    const figures = target.parentNode.querySelectorAll("figure");
    figures.forEach((figure, index) => (figure.hidden = index !== target.valueAsNumber));
  }
});

document.addEventListener("DOMContentLoaded", () => {
  if (document.querySelector("tr[aria-current]")) return;
  const rows = [...document.querySelectorAll("tr[data-case]")];
  openCase(rows.find((row) => !row.querySelector(".refused")) ?? rows[0]);
});
