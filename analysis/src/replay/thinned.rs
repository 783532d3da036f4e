//! A series that keeps every nth item once it grows long.

#[derive(Clone)]
pub(crate) struct Thinned<T, const CAPACITY: usize> {
    /// Items number 0, `stride`, 2 × `stride` and so on.
    pub items: Vec<T>,
    pub stride: u64,
    /// How many were offered.
    pub count: u64,
}

impl<T, const CAPACITY: usize> Default for Thinned<T, CAPACITY> {
    fn default() -> Self {
        Self { items: Vec::new(), stride: 1, count: 0 }
    }
}

impl<T, const CAPACITY: usize> Thinned<T, CAPACITY> {
    pub fn offer(&mut self, item: impl FnOnce() -> T) {
        if self.count & (self.stride - 1) == 0 {
            if self.items.len() == CAPACITY {
                let mut is_kept = false;
                self.items.retain(|_| {
                    is_kept = !is_kept;
                    is_kept
                });
                self.stride *= 2;
            }
            self.items.push(item());
        }
        self.count += 1;
    }
}
