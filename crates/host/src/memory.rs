//! This process's own memory.

/// Returns freed memory to the kernel. The allocator does that by itself only at the end of its heap.
pub fn give_back() {
    crate::sys::trim_heap();
}
