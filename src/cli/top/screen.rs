//! Drawing what was seen: all buffers above, and the lanes of the chosen one below.

use std::collections::VecDeque;

use ratatui::Frame;
use ratatui::layout::Constraint::{self, Fill, Length, Min};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Paragraph, Row, Table, TableState, Wrap};

use super::watch::{BufferSummary, LaneState, LaneSummary};
use crate::cli::text::{self, count, counted, figure, optional, safe};

const BUFFER_HEADER: [&str; 7] =
    ["BUFFER", "FILL", "STEPS", "STEPS/S", "SAMPLES/S", "WRITERS", "RETURN"];
const LANE_HEADER: [&str; 7] =
    ["LANE", "WRITER", "STEPS", "STEPS/S", "EPISODES", "RETURN", "STATE"];
const FILL_CELLS: usize = 8;
/// Narrower terminals show the fill as a number alone, which leaves room for the returns.
const WIDE: u16 = 96;

#[derive(Default)]
pub(super) struct Screen {
    buffers: TableState,
    /// Of the lanes.
    page: usize,
}

impl Screen {
    pub fn select(&mut self, by: isize) {
        self.buffers.select(Some(self.buffers.selected().unwrap_or(0).saturating_add_signed(by)));
        self.page = 0;
    }

    pub fn turn_page(&mut self, by: isize) {
        self.page = self.page.saturating_add_signed(by);
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>, views: &[BufferSummary]) {
        let height = (views.len().max(1) + 3).min((frame.area().height as usize / 2).max(4));
        let [upper, lower, keys] =
            Layout::vertical([Length(height as u16), Fill(1), Length(1)]).areas(frame.area());
        frame.render_widget(" ↑↓ buffer   PgUp PgDn lanes   q quit".dim(), keys);
        let chosen = self.buffers.selected().unwrap_or(0).min(views.len().saturating_sub(1));
        let Some(view) = views.get(chosen) else {
            let note =
                Paragraph::new(" There is no buffer yet. One appears here when it is created.");
            return frame.render_widget(note.block(framed("stepring top")), upper);
        };
        self.buffers.select(Some(chosen));
        self.draw_buffers(frame, upper, views);
        match &view.error {
            Some(error) => {
                let note = Paragraph::new(safe(error)).wrap(Wrap { trim: true });
                frame.render_widget(note.block(framed(&safe(&view.name))), lower);
            }
            None => self.draw_lanes(frame, lower, view),
        }
    }

    fn draw_buffers(&mut self, frame: &mut Frame<'_>, area: Rect, views: &[BufferSummary]) {
        let bar = if area.width >= WIDE { FILL_CELLS } else { 0 };
        let longest =
            views.iter().map(|view| Span::raw(safe(&view.name)).width()).max().unwrap_or(0);
        let name = longest.clamp(6, (area.width as usize / 5).max(6));
        let widths = [name, 5 + bar, 11, 10, 10, 9, 8].map(|width| width as u16);
        let spark = area.width.saturating_sub(widths.iter().sum::<u16>() + widths.len() as u16 + 4);
        let rows = views.iter().map(|view| {
            let mut cells = aligned(buffer_cells(view), 0);
            let filled = ((view.fill * bar as f64).round() as usize).min(bar);
            let gauge = ["━".repeat(filled).cyan(), "━".repeat(bar - filled).dark_gray()];
            cells[1].spans.splice(0..0, gauge);
            cells.push(sparkline(&view.returns, spark.into()).green().into());
            Row::new(cells)
        });
        let table = Table::new(rows, widths.map(Length).into_iter().chain([Length(spark)]))
            .header(Row::new(aligned(BUFFER_HEADER.map(String::from), 0)).bold())
            .highlight_symbol("> ")
            .row_highlight_style(Style::new().bold())
            .block(framed("stepring top"));
        frame.render_stateful_widget(table, area, &mut self.buffers);
    }

    fn draw_lanes(&mut self, frame: &mut Frame<'_>, area: Rect, view: &BufferSummary) {
        let room = usize::from(area.height.saturating_sub(3)).max(1);
        let pages = view.lanes.len().div_ceil(room).max(1);
        self.page = self.page.min(pages - 1);
        let mut lanes: Vec<_> = view.lanes.iter().enumerate().collect();
        let mut title = format!(
            "{}: {} in {}, {}",
            safe(&view.name),
            counted(view.capacity as u64, "row"),
            counted(lanes.len() as u64, "lane"),
            text::memory(view.nbytes, view.max_bytes, &view.ratios)
        );
        if pages > 1 {
            // Among many lanes, those in trouble must not be pages away.
            lanes.sort_by_key(|(_, lane)| lane.state.min(LaneState::Writing));
            title += &format!(", page {} of {pages}", self.page + 1);
        }
        let rows = lanes.into_iter().skip(self.page * room).take(room).map(|(at, lane)| {
            let mut cells = aligned(lane_cells(view, at, lane), 6);
            cells[6].style = Style::new().fg(colour(lane.state));
            Row::new(cells)
        });
        let widths: [Constraint; 7] =
            [Length(5), Length(8), Length(11), Length(10), Length(9), Length(9), Min(0)];
        let header = Row::new(aligned(LANE_HEADER.map(String::from), 6)).bold();
        let queue = view.queue.as_ref().map(|it| format!(" {} ", text::queue(it)).fg(Color::Reset));
        let block = queue.into_iter().fold(framed(&title), Block::title_bottom);
        frame.render_widget(Table::new(rows, widths).header(header).block(block), area);
    }
}

/// The same figures as lines of text.
pub(super) fn plain(views: &[BufferSummary]) -> String {
    let lanes = views.iter().map(|view| {
        let rows = view.lanes.iter().enumerate().map(|(at, lane)| lane_cells(view, at, lane));
        let body = view.error.as_deref().map_or_else(|| text::table(LANE_HEADER, &[6], rows), safe);
        let queue =
            view.queue.as_ref().map_or(String::new(), |it| format!(": {}", text::queue(it)));
        format!("\n\n{}{queue}\n{body}", safe(&view.name))
    });
    text::table(BUFFER_HEADER, &[0], views.iter().map(buffer_cells)) + &lanes.collect::<String>()
}

fn buffer_cells(view: &BufferSummary) -> [String; 7] {
    let writers = view.lanes.iter().filter(|lane| lane.stats.writer_pid.is_some()).count();
    let mut cells = [
        safe(&view.name),
        format!("{:4.0}%", view.fill * 100.0),
        count(view.queue.as_ref().map_or(view.steps, |queue| queue.depth)),
        rate(view.steps_per_second),
        rate(view.samples_per_second),
        format!("{writers}/{}", view.lanes.len()),
        figure(view.mean_return),
    ];
    if view.error.is_some() {
        cells[1..].fill("-".into());
    }
    cells
}

fn lane_cells(view: &BufferSummary, at: usize, lane: &LaneSummary) -> [String; 7] {
    let still = lane.moved.elapsed().as_secs();
    let state = match lane.state {
        LaneState::HeldUp => format!("held up by {}", optional(lane.stats.blocked_by_pid)),
        LaneState::Full => "waits for room".into(),
        LaneState::Stalled if view.is_rate_limited => format!("stalled {still} s, rate limit"),
        LaneState::Stalled => format!("stalled {still} s"),
        LaneState::Gone => "gone".into(),
        LaneState::Writing => "writing".into(),
        LaneState::Idle => "idle".into(),
        LaneState::Free => "free".into(),
    };
    [
        at.to_string(),
        optional(lane.stats.writer_pid),
        count(view.queue.as_ref().map_or(lane.stats.steps, |queue| queue.lane_depths[at])),
        rate(lane.steps_per_second),
        count(lane.stats.episodes),
        figure(lane.stats.mean_return),
        state,
    ]
}

fn rate(per_second: f64) -> String {
    count(per_second.ceil() as u64)
}

fn colour(state: LaneState) -> Color {
    match state {
        LaneState::HeldUp | LaneState::Full | LaneState::Stalled => Color::Yellow,
        LaneState::Gone => Color::Red,
        LaneState::Writing => Color::Green,
        LaneState::Idle | LaneState::Free => Color::Reset,
    }
}

/// Cells aligned to the right, but for the one of words at `left`.
fn aligned(cells: [String; 7], left: usize) -> Vec<Line<'static>> {
    let line = |(at, cell): (usize, String)| match at {
        0 if left == 0 => Line::from(cell),
        _ if at == left => Line::from(format!(" {cell}")),
        _ => Line::from(cell).right_aligned(),
    };
    cells.into_iter().enumerate().map(line).collect()
}

fn framed(title: &str) -> Block<'static> {
    let block = Block::bordered().border_type(BorderType::Rounded).border_style(Color::DarkGray);
    block.title(format!(" {title} ").fg(Color::Reset).bold())
}

/// The newest `width` values, scaled from the least to the greatest: returns are often negative.
fn sparkline(values: &VecDeque<f64>, width: usize) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let shown = values.iter().skip(values.len().saturating_sub(width)).copied();
    let least = shown.clone().fold(f64::INFINITY, f64::min);
    let range = shown.clone().fold(least, f64::max) - least;
    shown.map(|value| BARS[(((value - least) / range * 7.0).round() as usize).min(7)]).collect()
}
