//! Calls per second over time, as an SVG.

use std::fmt::{Error, Write};

use super::start::Start;

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = 700.0;
const TOP: f64 = 88.0;
const BOTTOM: f64 = 334.0;

// Mid-tones on no background, since an embedded image cannot tell the colour of its page.
const GREY: &str = "#727b85";
const BLUE: &str = "#2f81f7";
const ORANGE: &str = "#d2650f";

struct Axes {
    seconds: f64,
    decades: u32,
}

impl Axes {
    fn x(&self, seconds: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * seconds / self.seconds
    }

    /// Logarithmic, or the budget would lie on the axis. Adding one gives zero a place.
    fn y(&self, rate: usize) -> f64 {
        let top = 10_usize.pow(self.decades) as f64;
        BOTTOM - (BOTTOM - TOP) * (rate as f64).ln_1p() / top.ln_1p()
    }
}

pub fn draw(ours: &Start, baseline: &Start, size: usize, budget: usize) -> Result<String, Error> {
    let last = ours.calls.iter().chain(&baseline.calls).copied().max().unwrap_or(0);
    let axes = Axes {
        seconds: (last as f64 / 1000.0 + 1.0).ceil(),
        decades: ours.peak().max(baseline.peak()).max(budget).max(1).ilog10() + 1,
    };
    let title = format!("Management calls per second while {size} processes start");
    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-family="system-ui, sans-serif" font-size="13" fill="{GREY}">
<title>{title}</title>
<text x="{LEFT}" y="22" font-size="15" font-weight="600">{title} (log scale)</text>"#
    )?;
    grid(&mut svg, &axes)?;
    let sides =
        [("Each process for itself", ORANGE, 46.0, baseline), ("Lockstead", BLUE, 66.0, ours)];
    for (name, colour, y, start) in sides {
        let calls = start.calls.len();
        let peak = start.peak();
        let seconds = start.seconds;
        let points = curve(start, &axes);
        let swatch = y - 6.0;
        let label = LEFT + 26.0;
        writeln!(
            svg,
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2" stroke-linejoin="round"/>
<rect x="{LEFT}" y="{swatch}" width="18" height="3" fill="{colour}"/>
<text x="{label}" y="{y}">{name}: {calls} calls, at most {peak} a second, ready in {seconds:.1} s</text>"#
        )?;
    }
    let y = axes.y(budget);
    writeln!(
        svg,
        r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{GREY}" stroke-width="1.5" stroke-dasharray="6 4"/>
<text x="{RIGHT}" y="{y:.1}" dy="-7" text-anchor="end">budget: {budget} a second</text>
</svg>"#
    )?;
    Ok(svg)
}

fn grid(svg: &mut String, axes: &Axes) -> Result<(), Error> {
    for rate in std::iter::once(0).chain((0..=axes.decades).map(|power| 10_usize.pow(power))) {
        let y = axes.y(rate);
        writeln!(
            svg,
            r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{GREY}" stroke-opacity="0.25"/>
<text x="{LEFT}" y="{y:.1}" dx="-8" dy="4" text-anchor="end">{rate}</text>"#
        )?;
    }
    let end = axes.seconds as usize;
    for second in (0..=end).step_by(end.div_ceil(12)) {
        let x = axes.x(second as f64);
        writeln!(
            svg,
            r#"<text x="{x:.1}" y="{BOTTOM}" dy="18" text-anchor="middle">{second}</text>"#
        )?;
    }
    let middle = LEFT.midpoint(RIGHT);
    writeln!(
        svg,
        r#"<text x="{middle}" y="{BOTTOM}" dy="38" text-anchor="middle">seconds from the start</text>"#
    )
}

/// A point for every two pixels.
fn curve(start: &Start, axes: &Axes) -> String {
    let steps = ((RIGHT - LEFT) / 2.0) as u32;
    let point = |step: u32| {
        let seconds = axes.seconds * f64::from(step) / f64::from(steps);
        let rate = start.rate_at((seconds * 1000.0) as i64);
        format!("{:.0},{:.1}", axes.x(seconds), axes.y(rate))
    };
    (0..=steps).map(point).collect::<Vec<_>>().join(" ")
}
