use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Drawn on standard error, and only if that is a terminal.
pub(crate) fn bar(template: &str, steps: usize, shows: bool) -> ProgressBar {
    if !shows {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(steps as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}
