//! Ranks what is wrong, and folds what many partitions have in common into one line.

use std::collections::BTreeMap;

use millrace_record::NodeId;
use millrace_replication::Severity;

/// How many lines of one severity a status lists.
const MAX_LINES: usize = 25;
/// Topics with the same problem get a line each up to this many, and beyond it share one.
const MAX_TOPIC_LINES: usize = 5;
/// How many topics a shared line names, and how many partitions a topic's own line does.
const MAX_NAMED_TOPICS: usize = 100;
const MAX_NAMED_PARTITIONS: usize = 8;

/// Something that is wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub severity: Severity,
    pub text: String,
}

impl Problem {
    pub fn new(severity: Severity, text: impl Into<String>) -> Self {
        let text = text.into();
        Self { severity, text }
    }

    /// This problem, said of `subject`.
    pub fn about(self, subject: &str) -> Self {
        Self::new(self.severity, format!("{subject}: {}", self.text))
    }
}

/// The partitions that have each problem, by topic.
#[derive(Default)]
pub struct PartitionProblems<'a>(BTreeMap<Problem, BTreeMap<&'a str, Vec<usize>>>);

impl<'a> PartitionProblems<'a> {
    pub fn add(&mut self, problem: Problem, topic: &'a str, partition: usize) {
        let topics = self.0.entry(problem).or_default();
        topics.entry(topic).or_default().push(partition);
    }

    pub fn into_lines(self) -> impl Iterator<Item = Problem> {
        self.0.into_iter().flat_map(|(problem, topics)| {
            let subjects = subjects(&topics).into_iter();
            subjects.map(move |subject| problem.clone().about(&subject))
        })
    }
}

fn subjects(topics: &BTreeMap<&str, Vec<usize>>) -> Vec<String> {
    if topics.len() > MAX_TOPIC_LINES {
        let partitions: usize = topics.values().map(Vec::len).sum();
        let names = topics.keys().map(|name| format!("{name:?}"));
        let names = at_most(MAX_NAMED_TOPICS, names.collect()).join(", ");
        return vec![format!("{partitions} partitions of the topics {names}")];
    }
    let subject = |(name, partitions): (&&str, &Vec<usize>)| {
        let plural = if partitions.len() == 1 { "" } else { "s" };
        let numbers = partitions.iter().map(usize::to_string);
        let numbers = at_most(MAX_NAMED_PARTITIONS, numbers.collect()).join(", ");
        format!("topic {name:?}, partition{plural} {numbers}")
    };
    topics.iter().map(subject).collect()
}

/// The problems, worst first, and apart from them the warnings. Lines of one severity keep their order.
pub fn rank(all: Vec<Problem>) -> (Vec<String>, Vec<String>) {
    let mut by_severity = BTreeMap::<_, Vec<_>>::new();
    for Problem { severity, text } in all {
        by_severity.entry(severity).or_default().push(text);
    }
    let warnings = by_severity.remove(&Severity::Warning).unwrap_or_default();
    let problems = by_severity.into_values();
    let problems = problems.flat_map(|lines| at_most(MAX_LINES, lines));
    (problems.collect(), at_most(MAX_LINES, warnings))
}

/// "node 1 and node 3".
pub fn name_nodes(nodes: impl IntoIterator<Item = NodeId>) -> String {
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_unstable();
    let names = nodes.iter().map(|node| format!("node {node}"));
    Vec::from_iter(names).join(" and ")
}

fn at_most(limit: usize, mut items: Vec<String>) -> Vec<String> {
    if items.len() > limit {
        let more = items.len() - limit;
        items.truncate(limit);
        items.push(format!("and {more} more"));
    }
    items
}
