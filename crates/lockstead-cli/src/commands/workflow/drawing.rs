//! A graph as lines of text. Each task's edges run down one lane until its last child. Pure.

/// With more lanes than this, a list of parents is easier to read.
const MAX_LANES: usize = 16;

#[derive(Clone, Default)]
pub struct Row {
    /// The line with the task on it.
    pub node: String,
    /// The lanes that go on from there.
    pub below: String,
}

/// A row for each task, given each one's parents, which come before it. `None` if it is too wide.
pub fn draw(parents: &[Vec<usize>]) -> Option<Vec<Row>> {
    let mut last_child = vec![None; parents.len()];
    for (child, own) in parents.iter().enumerate() {
        own.iter().for_each(|parent| last_child[*parent] = Some(child));
    }
    let mut lanes = [None; MAX_LANES];
    let mut rows = Vec::new();
    for (task, own) in parents.iter().enumerate() {
        let is_parent = |lane: &Option<usize>| lane.is_some_and(|owner| own.contains(&owner));
        let ends_here =
            |lane: &Option<usize>| lane.is_some_and(|owner| last_child[owner] == Some(task));
        let column = lanes.iter().position(ends_here).or(lanes.iter().position(Option::is_none))?;
        let first = lanes.iter().position(is_parent).map_or(column, |first| first.min(column));
        let last = lanes.iter().rposition(is_parent).map_or(column, |last| last.max(column));
        let mut node = String::new();
        for (place, lane) in lanes.iter_mut().enumerate() {
            let [at_first, between, at_last] =
                match (ends_here(lane), is_parent(lane), lane.is_some()) {
                    _ if place == column => ['●'; 3],
                    (true, ..) => ['╰', '┴', '╯'],
                    (_, true, _) => ['├', '┼', '┤'],
                    (.., true) => ['│'; 3],
                    _ if (first..last).contains(&place) => ['─'; 3],
                    _ => [' '; 3],
                };
            node.push(if place == first {
                at_first
            } else if place == last {
                at_last
            } else {
                between
            });
            node.push(if (first..last).contains(&place) { '─' } else { ' ' });
            if ends_here(lane) {
                *lane = None;
            }
        }
        lanes[column] = last_child[task].map(|_| task);
        let below: String =
            lanes.iter().map(|lane| if lane.is_some() { "│ " } else { "  " }).collect();
        rows.push(Row { node: node.trim_end().into(), below: below.trim_end().into() });
    }
    Some(rows)
}
