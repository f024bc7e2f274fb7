//! Numbers, strings, NumPy arrays and torch tensors, recognised by the calls that would make them.

use super::{Pickle, PickleNode, Pickled};
use crate::batch::{Bytes, Shape, byte_count};
use crate::schema::limits;
use crate::{DType, Value};

/// Far more than the pickles before a tensor's elements have.
const STORAGE_OPCODES: usize = 256;
const STORAGE_HEADER_BYTES: usize = 2048;
/// More than the code of any type has.
const CODE_BYTES: usize = 32;

impl<'p, 'a> Pickled<'p, 'a> {
    /// This value as an array, if it is a number, a string, an array or tensor of one of our
    /// types, or a list of numbers of one type.
    pub fn value(self) -> Option<Value<'a>> {
        let PickleNode::List(_) = self.node() else { return self.single_value() };
        let number = |item: Self| match item.view() {
            // An array among them is not copied only to be turned down.
            Some(view) if !view.shape.is_empty() || !view.dtype.is_number() => None,
            Some(view) => view.into_value(),
            None => item.single_value(),
        };
        let dtype = number(self.member(0)?).filter(|first| first.dtype.is_number())?.dtype;
        let mut bytes = smallvec::SmallVec::new();
        for item in self.items() {
            bytes.extend_from_slice(&number(item)?.into_dtype(dtype, "").ok()?);
        }
        let shape = Shape::from_slice(&[self.items().len()]);
        Some(Value::array(dtype, shape, Bytes::Owned(bytes)))
    }

    /// The elements of a NumPy array of Python objects that has one axis.
    pub fn objects(self) -> Option<impl ExactSizeIterator<Item = Self> + Clone> {
        self.object_array().filter(|(shape, _)| shape.len() == 1).map(|(_, elements)| elements)
    }

    /// The shape and the elements of a NumPy array of Python objects.
    pub fn object_array(self) -> Option<(Shape, impl ExactSizeIterator<Item = Self> + Clone)> {
        let state = self.state().filter(|_| matches!(self.call(), Some(("_reconstruct", _))))?;
        let (shape, elements) = (state.member(1)?.counts()?, state.member(4)?.items());
        (byte_count(DType::U8, &shape) == Some(elements.len())).then_some((shape, elements))
    }

    /// Whether it is an array or a tensor, even if of a type that we lack.
    pub fn is_array(self) -> bool {
        matches!(self.call(), Some(("_reconstruct" | "_frombuffer" | "_rebuild_tensor_v2", _)))
    }

    fn single_value(self) -> Option<Value<'a>> {
        let string = |bytes: &'a [u8]| {
            let bytes = if bytes.is_empty() { &[0] } else { bytes };
            Value::from_bytes(DType::Bytes(bytes.len().try_into().ok()?), &[], bytes).ok()
        };
        match *self.node() {
            PickleNode::Bool(flag) => Some(flag.into()),
            PickleNode::Int(number) => Some(number.into()),
            PickleNode::Float(number) => Some(number.into()),
            PickleNode::Text(text) => string(text.as_bytes()),
            PickleNode::Bytes(bytes) => string(bytes),
            _ => self.view()?.into_value(),
        }
    }

    fn view(self) -> Option<Strided<'a>> {
        let (name, args) = self.call()?;
        match name {
            "scalar" => Strided::packed(args.member(1)?, args.member(0)?, Shape::new(), false),
            "_reconstruct" => {
                let state = self.state()?;
                let is_fortran = matches!(state.member(3)?.node(), PickleNode::Bool(true));
                let shape = state.member(1)?.counts()?;
                Strided::packed(state.member(4)?, state.member(2)?, shape, is_fortran)
            }
            "_frombuffer" => {
                let is_fortran = args.member(3)?.text()? == "F";
                let shape = args.member(2)?.counts()?;
                let view = Strided::packed(args.member(0)?, args.member(1)?, shape, is_fortran)?;
                match args.member(4).filter(|axes| !axes.is_none()) {
                    Some(axes) => view.transposed(&axes.counts()?),
                    None => Some(view),
                }
            }
            // What our own exports use.
            "frombuffer" => {
                let count = args.member(0)?.bytes()?.len() / args.member(1)?.dtype()?.0.size();
                Strided::packed(
                    args.member(0)?,
                    args.member(1)?,
                    Shape::from_slice(&[count]),
                    false,
                )
            }
            "_rebuild_tensor_v2" => {
                let ("_load_from_bytes", storage) = args.member(0)?.call()? else { return None };
                let (dtype, bytes) = torch_storage(storage.member(0)?.bytes()?)?;
                let bytes = bytes.get(args.member(1)?.count()?.checked_mul(dtype.size())?..)?;
                let (shape, strides) = (args.member(2)?.counts()?, args.member(3)?.counts()?);
                Some(Strided { dtype, is_swapped: false, shape, strides, bytes })
            }
            _ => None,
        }
    }

    /// Our type for a NumPy dtype or its string, and whether it is big-endian.
    fn dtype(self) -> Option<(DType, bool)> {
        let (order, code) = match self.text() {
            Some(text) => text.split_at_checked(1)?,
            None => (self.state()?.member(1)?.text()?, self.call()?.1.member(0)?.text()?),
        };
        Some((numpy_type(code)?, order == ">"))
    }

    /// Python 2 has one type for bytes and text.
    fn bytes(self) -> Option<&'a [u8]> {
        if let PickleNode::Bytes(bytes) = self.node() {
            Some(bytes)
        } else {
            self.text().map(str::as_bytes)
        }
    }

    pub fn count(self) -> Option<usize> {
        if let PickleNode::Int(count) = *self.node() { count.try_into().ok() } else { None }
    }

    /// A shape, or strides.
    fn counts(self) -> Option<Shape> {
        (self.items().len() <= limits::AXES).then(|| self.items().map(Self::count).collect())?
    }
}

/// Our type for NumPy's code without its byte order, such as `f4`.
pub(crate) fn numpy_type(code: &str) -> Option<DType> {
    let (kind, size) = code.split_at_checked(1).filter(|_| code.len() <= CODE_BYTES)?;
    let bits = size.parse::<u32>().ok()?.checked_mul(8)?;
    let name = match kind {
        "b" => "bool".into(),
        "i" => format!("int{bits}"),
        "u" => format!("uint{bits}"),
        "f" => format!("float{bits}"),
        _ => code.to_owned(),
    };
    name.parse().ok()
}

/// An array whose first axis is the fastest in `bytes`, in row-major order.
pub(crate) fn from_fortran<'a>(
    dtype: DType,
    is_swapped: bool,
    shape: &[usize],
    bytes: &'a [u8],
) -> Option<Value<'a>> {
    let (shape, strides) = (Shape::from_slice(shape), packed_strides(shape, true));
    Strided { dtype, is_swapped, shape, strides, bytes }.into_value()
}

/// The type and the elements of a storage in torch's older format: five pickles, of which the
/// fourth names the type, then a count of elements.
fn torch_storage(bytes: &[u8]) -> Option<(DType, &[u8])> {
    let header = &bytes[..bytes.len().min(STORAGE_HEADER_BYTES)];
    let mut rest = header;
    let mut next = || Pickle::parse(&mut rest, STORAGE_OPCODES).ok();
    let [_magic, _protocol, _system, storage, _keys] =
        [next()?, next()?, next()?, next()?, next()?];
    let dtype = match storage.root().member(1)?.global()? {
        "BoolStorage" => DType::Bool,
        "ByteStorage" => DType::U8,
        "CharStorage" => DType::I8,
        "ShortStorage" => DType::I16,
        "IntStorage" => DType::I32,
        "LongStorage" => DType::I64,
        "HalfStorage" => DType::F16,
        "BFloat16Storage" => DType::BF16,
        "FloatStorage" => DType::F32,
        "DoubleStorage" => DType::F64,
        _ => return None,
    };
    Some((dtype, bytes.get(header.len() - rest.len() + size_of::<i64>()..)?))
}

/// An array as it lies in a pickle. Strides count elements.
struct Strided<'a> {
    dtype: DType,
    is_swapped: bool,
    shape: Shape,
    strides: Shape,
    bytes: &'a [u8],
}

impl<'a> Strided<'a> {
    fn packed(
        bytes: Pickled<'_, 'a>,
        dtype: Pickled<'_, 'a>,
        shape: Shape,
        is_fortran: bool,
    ) -> Option<Self> {
        let (dtype, is_swapped) = dtype.dtype()?;
        let strides = packed_strides(&shape, is_fortran);
        Some(Self { dtype, is_swapped, shape, strides, bytes: bytes.bytes()? })
    }

    fn transposed(self, axes: &[usize]) -> Option<Self> {
        let pick =
            |all: &Shape| axes.iter().map(|&axis| all.get(axis).copied()).collect::<Option<_>>();
        Some(Self { shape: pick(&self.shape)?, strides: pick(&self.strides)?, ..self })
    }

    fn into_value(self) -> Option<Value<'a>> {
        let Self { dtype, is_swapped, shape, strides, bytes } = self;
        // Strides of 0 could make a few bytes any size.
        let length = byte_count(dtype, &shape).filter(|&length| length <= bytes.len())?;
        if !is_swapped && strides == packed_strides(&shape, false) {
            return Some(Value::array(dtype, shape, Bytes::Borrowed(&bytes[..length])));
        } else if strides.len() != shape.len() {
            return None;
        }
        let size = dtype.size();
        // A walk is charged only for the values that it gets, so a failure must come before the copy.
        let last = shape.iter().zip(&strides).fold(0_usize, |at, (&axis, &stride)| {
            at.saturating_add(axis.saturating_sub(1).saturating_mul(stride))
        });
        if length > 0 && last >= bytes.len() / size {
            return None;
        }
        let mut packed = smallvec::SmallVec::with_capacity(length);
        for element in 0..length / size {
            let (mut rest, mut at) = (element, 0);
            for (&axis, &stride) in shape.iter().zip(&strides).rev() {
                at += rest % axis * stride;
                rest /= axis;
            }
            packed.extend_from_slice(&bytes[at * size..][..size]);
            if is_swapped {
                packed[element * size..].reverse();
            }
        }
        Some(Value::array(dtype, shape, Bytes::Owned(packed)))
    }
}

fn packed_strides(shape: &[usize], is_fortran: bool) -> Shape {
    let faster = |axis: usize| if is_fortran { &shape[..axis] } else { &shape[axis + 1..] };
    (0..shape.len()).map(|axis| byte_count(DType::U8, faster(axis)).unwrap_or(0)).collect()
}
