const valueOf = (row, column) => row.cells[column].dataset.value ?? row.cells[column].textContent;
const compare = (a, b) => (isNaN(a - b) ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const head = button.parentElement, body = head.closest("table").tBodies[0];
    const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const each of head.parentElement.cells) each.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const order = (a, b) => sign * compare(valueOf(a, head.cellIndex), valueOf(b, head.cellIndex));
    body.append(...[...body.rows].sort(order));
  });
}
