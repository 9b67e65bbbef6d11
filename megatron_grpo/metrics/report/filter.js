// Filters the page's completions. It only hides and shows elements, and never reads or writes a model's text.
const form = document.getElementById("filter"), more = document.getElementById("more"), fields = form.elements;
const groups = [...document.querySelectorAll(".group")].map(element => ({
  element,
  rows: [...element.querySelectorAll(".completion")].map(row => [row, new Map(JSON.parse(row.dataset.scores))]),
}));
const GROUPS_AT_ONCE = 20;
let limit = GROUPS_AT_ONCE;

// An empty field is no bound, and a completion that lacks the score passes no bound.
const within = (value, least, most) =>
  (least.value === "" || Number(value) >= least.valueAsNumber) && (most.value === "" || Number(value) <= most.valueAsNumber);

function update() {
  let matchingGroups = 0, matchingRows = 0;
  for (const { element, rows } of groups) {
    const { run, split, step } = element.dataset;
    const chosen = ["", run].includes(fields.run.value) && ["", split].includes(fields.split.value)
      && within(step, fields.first, fields.last);
    let count = 0;
    for (const [row, scores] of rows) {
      row.hidden = !(chosen && within(scores.get(fields.score.value), fields.least, fields.most));
      count += !row.hidden;
    }
    element.hidden = !count || ++matchingGroups > limit;
    matchingRows += count;
  }
  fields.count.value = `Completions that match: ${matchingRows}. Groups: ${matchingGroups}.`;
  more.hidden = matchingGroups <= limit;
}

for (const kind of ["input", "change"]) form.addEventListener(kind, () => { limit = GROUPS_AT_ONCE; update(); });
more.addEventListener("click", () => { limit += GROUPS_AT_ONCE; update(); });
form.hidden = false;
update();
