//! Prompts for measuring the expert cache, on as many subjects as there are prompts.

/// What the cache has seen before it is measured.
pub const WARM_UP: [&str; 2] = [
    "Explain how a canal lock raises a boat.",
    "Write a shell script that renames every photo in a folder by its date.",
];

pub const UNSEEN: [&str; 6] = [
    "Give me a recipe for lentil soup for four people.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 180 km in 2.5 hours. How long does it need for 450 km? Show each step.",
    "Schreibe eine kurze Geschichte über einen Fuchs im Winter.",
    "What were the main causes of the fall of the Western Roman Empire?",
    "Draft a polite letter asking my landlord to repair the heating.",
];

/// In tokens. The cache takes a while to follow a new subject, so short answers favour it less.
pub const ANSWER_LENGTHS: [usize; 2] = [96, 256];
