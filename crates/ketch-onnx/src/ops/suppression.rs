//! Non-maximum suppression.

use super::Rule;

pub(super) const RULES: &[(&str, Rule)] = &[];
