//! A link whose rate is shared evenly by the cores that are putting through it.

#[derive(Clone, Default)]
pub struct SharedLink {
    /// Its rate, and the most of that which one put can take.
    bytes_per_s: f64,
    put_bytes_per_s: f64,
    /// Each put's lane, and the bytes that it had left at `as_of_s`.
    puts: Vec<(usize, f64)>,
    as_of_s: f64,
    /// Counts the changes, each of which outdates the last forecast.
    pub version: usize,
}

impl SharedLink {
    pub fn new(bytes_per_s: f64, put_bytes_per_s: f64) -> Self {
        Self { bytes_per_s, put_bytes_per_s, ..Self::default() }
    }

    pub fn start(&mut self, lane: usize, size_bytes: usize, now_s: f64) {
        self.catch_up(now_s);
        self.puts.push((lane, size_bytes as f64));
    }

    /// Ends the put that [`Self::forecast_s`] was about, and returns its lane.
    pub fn finish(&mut self, now_s: f64) -> usize {
        self.catch_up(now_s);
        self.puts.remove(self.shortest().expect("one was forecast")).0
    }

    /// When the next put ends, unless another starts first.
    pub fn forecast_s(&self) -> Option<f64> {
        let left_bytes = self.puts[self.shortest()?].1.max(0.0);
        Some(self.as_of_s + left_bytes / self.share_bytes_per_s())
    }

    fn shortest(&self) -> Option<usize> {
        (0..self.puts.len()).min_by(|&a, &b| self.puts[a].1.total_cmp(&self.puts[b].1))
    }

    /// The rate of each put.
    fn share_bytes_per_s(&self) -> f64 {
        (self.bytes_per_s / self.puts.len() as f64).min(self.put_bytes_per_s)
    }

    fn catch_up(&mut self, now_s: f64) {
        let moved_bytes = (now_s - self.as_of_s) * self.share_bytes_per_s();
        self.puts.iter_mut().for_each(|(_, left_bytes)| *left_bytes -= moved_bytes);
        (self.as_of_s, self.version) = (now_s, self.version + 1);
    }
}
