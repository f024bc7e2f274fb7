//! The few pickles that Tianshou needs, put together from opcodes.

/// A pickle of protocol 5 that is being written. Each opcode has its name in `pickletools`.
pub(super) struct Pickler(Vec<u8>);

impl Pickler {
    pub fn new() -> Self {
        Self(b"\x80\x05".to_vec()) // PROTO
    }

    /// The bytes since the last call.
    pub fn drain(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }

    pub fn stop(&mut self) -> &mut Self {
        self.put(b".") // STOP
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.put(b"X").put(&(text.len() as u32).to_le_bytes()).put(text.as_bytes()) // BINUNICODE
    }

    pub fn count(&mut self, count: usize) -> &mut Self {
        self.put(b"\x8a\x08").put(&(count as u64).to_le_bytes()) // LONG1
    }

    pub fn float(&mut self, value: f64) -> &mut Self {
        self.put(b"G").put(&value.to_be_bytes()) // BINFLOAT
    }

    pub fn begin_list(&mut self) -> &mut Self {
        self.put(b"](") // EMPTY_LIST, MARK
    }

    pub fn end_list(&mut self) -> &mut Self {
        self.put(b"e") // APPENDS
    }

    /// Keys and values follow in turn.
    pub fn begin_dict(&mut self) -> &mut Self {
        self.put(b"}(") // EMPTY_DICT, MARK
    }

    pub fn end_dict(&mut self) -> &mut Self {
        self.put(b"u") // SETITEMS
    }

    /// An instance of a class of `tianshou.data`. Its attributes' names and values follow in turn.
    pub fn begin_object(&mut self, class: &str) -> &mut Self {
        self.global("tianshou.data", class).put(b")\x81").begin_dict() // EMPTY_TUPLE, NEWOBJ
    }

    pub fn end_object(&mut self) -> &mut Self {
        self.end_dict().put(b"b") // BUILD
    }

    /// A writable array with one axis, whose `bytes` must follow.
    pub fn begin_array(&mut self, bytes: usize) -> &mut Self {
        self.global("numpy", "frombuffer").put(b"\x96").put(&(bytes as u64).to_le_bytes()) // BYTEARRAY8
    }

    /// `dtype` is NumPy's code, such as `<f8`.
    pub fn end_array(&mut self, dtype: &str) -> &mut Self {
        self.text(dtype).put(b"\x86R") // TUPLE2, REDUCE
    }

    pub fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.put(format!("c{module}\n{name}\n").as_bytes()) // GLOBAL
    }
}
