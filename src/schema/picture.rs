//! Which axes of a field are an image's height, width and channels.

/// The most pixels along a side that JPEG's decoders take.
const LONGEST_SIDE: usize = 65_500;

/// The layout of an image that JPEG can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Picture {
    pub height: usize,
    pub width: usize,
    /// 1 or 3.
    pub channels: usize,
    pub channels_first: bool,
}

impl Picture {
    /// Where both the first and the last axis could be the channels, it is the last.
    pub fn of(shape: &[usize]) -> Option<Self> {
        let (height, width, channels, channels_first) = match *shape {
            [height, width] => (height, width, 1, false),
            [height, width, channels @ (1 | 3)] => (height, width, channels, false),
            [channels @ (1 | 3), height, width] => (height, width, channels, true),
            _ => return None,
        };
        let fits = [height, width].iter().all(|side| (1..=LONGEST_SIDE).contains(side));
        fits.then_some(Self { height, width, channels, channels_first })
    }
}
