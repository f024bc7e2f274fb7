//! Writing a file of very many small datasets, one after another.
//!
//! The library's writer keeps every object in memory until the file is closed, and takes longer for
//! each the more it has. This one uses the library only to encode: an object goes to the end of the
//! file as soon as it is made, and its maker keeps nothing but its address.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rust_hdf5::format::dense_link::build_dense_links;
use rust_hdf5::format::global_heap::{GlobalHeapCollection, encode_vlen_reference};
use rust_hdf5::format::messages::attribute::AttributeMessage;
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::format::messages::dataspace::DataspaceMessage;
use rust_hdf5::format::messages::fill_value::FillValueMessage;
use rust_hdf5::format::messages::group_info::GroupInfoMessage;
use rust_hdf5::format::messages::link::LinkMessage;
use rust_hdf5::format::messages::link_info::LinkInfoMessage;
use rust_hdf5::format::messages::{
    MSG_ATTRIBUTE, MSG_DATA_LAYOUT, MSG_DATASPACE, MSG_DATATYPE, MSG_FILL_VALUE, MSG_GROUP_INFO,
    MSG_LINK, MSG_LINK_INFO,
};
use rust_hdf5::format::object_header::ObjectHeader;
use rust_hdf5::format::superblock::SuperblockV2V3;
use rust_hdf5::format::{FormatContext, UNDEF_ADDR};
use rust_hdf5::{CreationOrder, DatatypeMessage};

use super::{axes, datatype};
use crate::formats::atomic::cannot_write;
use crate::{DType, Error, Result};

const SIZES: FormatContext = FormatContext { sizeof_addr: 8, sizeof_size: 8 };
/// HDF5's default: a group with more links keeps them in an index, and not in its header.
const MOST_COMPACT_LINKS: usize = 8;
const LAYOUT_VERSION: u8 = 3;

/// Where a dataset or a group is. Each must be a member of exactly one group.
#[derive(Clone, Copy)]
pub(crate) struct Address(u64);

/// A file that is being written, each group after its members.
pub(crate) struct Hdf5Appender {
    file: File,
    /// The path that errors name.
    target: PathBuf,
    end: u64,
}

impl Hdf5Appender {
    /// What a dataset of text has for each string: where in the file it lies.
    pub const TEXT_BYTES: usize = 16;

    /// Creates the file at `draft`, which errors call `target`.
    pub fn create(draft: &Path, target: &Path) -> Result<Self> {
        let file = File::create_new(draft).map_err(|error| cannot_write(target, error))?;
        Ok(Self { file, target: target.into(), end: SuperblockV2V3::size_for(8) as u64 })
    }

    /// Makes a dataset of zeros. Gives also the offset of its values, for [`Self::write`].
    pub fn dataset(&mut self, dtype: DType, shape: &[usize]) -> Result<(Address, u64)> {
        let shape = axes(shape);
        let (datatype, size) = match dtype {
            DType::Str => (DatatypeMessage::vlen_string_utf8(), Self::TEXT_BYTES),
            _ => (datatype(dtype), dtype.size()),
        };
        let bytes = shape.iter().product::<u64>() * size as u64;
        let values = self.reserve(bytes);
        let stored_at = if bytes == 0 { UNDEF_ADDR } else { values };
        let layout = DataLayoutMessage::contiguous(LAYOUT_VERSION, stored_at, bytes);
        let dataset = self.object([
            (MSG_DATASPACE, DataspaceMessage::simple(&shape).encode(&SIZES)),
            (MSG_DATATYPE, datatype.encode(&SIZES)),
            (MSG_FILL_VALUE, FillValueMessage::default().encode()),
            (MSG_DATA_LAYOUT, layout.encode(&SIZES)),
        ])?;
        Ok((dataset, values))
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(|error| cannot_write(&self.target, error))
    }

    /// Like [`Self::write`], for a dataset of text.
    pub fn write_texts(&mut self, offset: u64, texts: &[&str]) -> Result<()> {
        // The library takes longer for each string the more a collection has.
        const IN_A_COLLECTION: usize = 256;
        let mut references = Vec::new();
        for texts in texts.chunks(IN_A_COLLECTION) {
            let (mut collection, address) = (GlobalHeapCollection::new(), self.end);
            for text in texts {
                let index =
                    collection.add_object(text.as_bytes().into()).map_err(|it| self.failure(it))?;
                let len = text.len() as u32;
                references.extend(encode_vlen_reference(len, address, index.into(), &SIZES));
            }
            let bytes = collection.encode(&SIZES);
            self.reserve(bytes.len() as u64);
            self.write(address, &bytes)?;
        }
        self.write(offset, &references)
    }

    /// Makes a group with counts as attributes. A member with a `/` in its path goes in a subgroup.
    pub fn group(
        &mut self,
        members: &[(impl AsRef<str>, Address)],
        counts: &[(&str, usize)],
    ) -> Result<Address> {
        let (mut links, mut subgroups) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (path, address) in members {
            match path.as_ref().split_once('/') {
                Some((name, rest)) => subgroups.entry(name).or_default().push((rest, *address)),
                None => links.push(link(path.as_ref(), *address)),
            }
        }
        for (name, members) in subgroups {
            links.push(link(name, self.group(&members, &[])?));
        }
        let mut index = LinkInfoMessage::compact();
        if links.len() > MOST_COMPACT_LINKS {
            let mut reserve = |bytes| self.reserve(bytes);
            let dense =
                build_dense_links(&links, None, &SIZES, CreationOrder::Untracked, &mut reserve)
                    .map_err(|error| self.failure(error))?;
            dense.blocks.iter().try_for_each(|block| self.write(block.addr, &block.image))?;
            (index, links) = (dense.linfo, Vec::new());
        }
        let counts = counts.iter().map(|&(name, count)| {
            let value = (count as i64).to_le_bytes().into();
            let attribute = AttributeMessage::scalar_numeric(name, datatype(DType::I64), value);
            (MSG_ATTRIBUTE, attribute.encode(&SIZES))
        });
        let links = links.into_iter().map(|(_, encoded)| (MSG_LINK, encoded));
        let head = [
            (MSG_LINK_INFO, index.encode(&SIZES)),
            (MSG_GROUP_INFO, GroupInfoMessage::default().encode()),
        ];
        self.object(head.into_iter().chain(links).chain(counts))
    }

    /// Completes the file with the members of its root, and gives its size.
    pub fn close(mut self, members: &[(impl AsRef<str>, Address)]) -> Result<u64> {
        let Address(root) = self.group(members, &[])?;
        let superblock = SuperblockV2V3 {
            version: 2,
            sizeof_offsets: SIZES.sizeof_addr,
            sizeof_lengths: SIZES.sizeof_size,
            file_consistency_flags: 0,
            base_address: 0,
            superblock_extension_address: UNDEF_ADDR,
            end_of_file_address: self.end,
            root_group_object_header_address: root,
        };
        self.write(0, &superblock.encode()).map(|()| self.end)
    }

    fn reserve(&mut self, bytes: u64) -> u64 {
        self.end += bytes;
        self.end - bytes
    }

    fn object(&mut self, messages: impl IntoIterator<Item = (u16, Vec<u8>)>) -> Result<Address> {
        let mut header = ObjectHeader::new();
        messages.into_iter().for_each(|(kind, message)| header.add_message(kind, 0, message));
        let bytes = header.encode().map_err(|error| self.failure(error))?;
        let address = self.reserve(bytes.len() as u64);
        self.write(address, &bytes).map(|()| Address(address))
    }

    fn failure(&self, error: impl ToString) -> Error {
        cannot_write(&self.target, io::Error::other(error.to_string()))
    }
}

fn link(name: &str, Address(address): Address) -> (LinkMessage, Vec<u8>) {
    let link = LinkMessage::hard(name, address);
    let encoded = link.encode(&SIZES);
    (link, encoded)
}
