//! Restores the state at one offset of a journal, and journals each step.
//!
//! It runs unconfined in a tree that the command has shaped, so it reaches files only through `directories`. Each pass
//! loads the history again, including the records of the earlier passes. So it can start from any interrupted state.

use crate::policy::UndoSettings;
use crate::sys;
use crate::undo::attributes::write_attributes;
use crate::undo::blobs::open_contents;
use crate::undo::comparison::{Comparer, Difference, Preimage};
use crate::undo::directories::{DirectoryCursor, Entry, set_permissions};
use crate::undo::file_state::FileState;
use crate::undo::history::{ObjectFlags, ObjectId, PathObjects, WalkOrder};
use crate::undo::log::JournalLog;
use crate::undo::record::SavedContents;
use crate::undo::seal::{SealOccasion, seal_journal};
use crate::undo::writer::{JournalWriter, OpenFile, Operation};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, RenameFlags, openat, renameat2};
use nix::sys::stat::{Mode, SFlag, mkdirat, mknodat};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, fchownat, linkat, symlinkat, unlinkat};
use rustc_hash::{FxHashMap, FxHashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

/// The paths to restore, with their descendants. An empty list selects all.
#[derive(Clone, Copy)]
pub struct PathSelection<'a>(pub &'a [PathBuf]);

impl PathSelection<'_> {
    pub fn contains_path(self, path: &Path) -> bool {
        self.0.is_empty() || self.0.iter().any(|selected| path.starts_with(selected))
    }

    fn has_descendant_of(self, path: &Path) -> bool {
        self.0.iter().any(|selected| selected.starts_with(path))
    }

    /// Compares a selected path, or a missing directory that a selected path needs.
    pub fn compare_path(self, comparer: &Comparer, objects: PathObjects) -> io::Result<Option<Difference>> {
        let history = &comparer.history;
        let is_needed = || {
            self.has_descendant_of(objects.path)
                && history.is_directory(objects.before)
                && !history.is_directory(objects.current)
        };
        if self.contains_path(objects.path) || is_needed() { comparer.compare_path(objects) } else { Ok(None) }
    }
}

pub enum RestoreEvent<'a> {
    /// One more path has its final state.
    Restored,
    /// The restore is still working.
    Progress,
    /// The path has no pre-image, and is left as it is.
    Lost(&'a Path),
    Failed(&'a Path, io::Error),
}

pub struct Restorer<'a> {
    writer: JournalWriter,
    start_offset: u32,
    selection: PathSelection<'a>,
    /// The permissions to set at the end, for the directories that were opened up or created.
    directory_permissions: std::collections::BTreeMap<PathBuf, u32>,
    /// The first restored path of each object with several hard links.
    linked_paths: FxHashMap<ObjectId, PathBuf>,
    report_event: &'a mut dyn FnMut(RestoreEvent),
}

impl<'a> Restorer<'a> {
    pub fn new(
        log: JournalLog,
        workspace: &Path,
        start_offset: u32,
        selection: PathSelection<'a>,
        report_event: &'a mut dyn FnMut(RestoreEvent),
    ) -> io::Result<Self> {
        // Whatever a restore replaces must be recoverable, so no size limit applies.
        let settings = UndoSettings { required: Some(true), max_size: Some(u64::MAX), ..UndoSettings::default() };
        Ok(Self {
            writer: JournalWriter::new(log, workspace, settings)?,
            start_offset,
            selection,
            directory_permissions: Default::default(),
            linked_paths: FxHashMap::default(),
            report_event,
        })
    }

    /// An error for one path is reported, and the others are still restored.
    pub fn restore_paths(mut self) -> io::Result<JournalLog> {
        let mut comparer = self.load_comparer()?;
        while self.unlock_directories(&comparer)? {
            comparer = self.reload_comparer(comparer)?;
        }
        self.reverse_renames(&comparer)?;
        comparer = self.reload_comparer(comparer)?;
        // A file that was removed from its new path looks lost to the rest of that pass, which then keeps its old path.
        if self.remove_paths(&comparer)? {
            comparer = self.reload_comparer(comparer)?;
            self.remove_paths(&comparer)?;
        }
        comparer = self.reload_comparer(comparer)?;
        self.create_paths(&comparer)?;
        drop(comparer);
        self.set_directory_permissions();
        let mut log = self.writer.into_log();
        seal_journal(&mut log, SealOccasion::RestoreEnd)?;
        Ok(log)
    }

    fn load_comparer(&self) -> io::Result<Comparer> {
        self.writer.access_log(|log| Comparer::load(log, self.start_offset))
    }

    fn reload_comparer(&self, comparer: Comparer) -> io::Result<Comparer> {
        if self.writer.access_log(|log| Ok(log.header.committed_length))? == comparer.history.header.committed_length {
            return Ok(comparer);
        }
        drop(comparer);
        self.load_comparer()
    }

    fn apply_change(&self, operation: Operation, perform: impl FnOnce() -> nix::Result<()>) -> io::Result<()> {
        let transaction = self.writer.begin_change(operation).map_err(io::Error::other)?;
        perform()?;
        transaction.commit_change();
        Ok(())
    }

    fn save_file(&self, path_fd: BorrowedFd, path: &Path, changes_contents: bool) -> io::Result<()> {
        let file = OpenFile { path_fd, path: Some(path) };
        self.apply_change(Operation::Modify { file, changes_contents }, || Ok(()))
    }

    /// Gives the owner `permissions` on `entry`. Returns whether that changed the mode.
    fn add_permissions(&self, entry: Entry, state: &FileState, permissions: u32) -> io::Result<bool> {
        if !state.lacks_owner_permissions(permissions) {
            return Ok(false);
        }
        let path_fd = entry.open_path_fd()?;
        self.save_file(path_fd.as_fd(), entry.path, false)?;
        set_permissions(path_fd.as_fd(), state.permissions() | permissions)?;
        Ok(true)
    }

    /// Makes the directories on the way to the changes accessible. Returns whether it changed one.
    ///
    /// A directory that only leads to others can be above everything that the run could write, so it is left alone.
    fn unlock_directories(&mut self, comparer: &Comparer) -> io::Result<bool> {
        let mut has_changed = false;
        comparer.history.walk_paths(WalkOrder::ParentsFirst, |objects @ PathObjects { path, current, .. }| {
            if comparer.history.is_directory(current)
                && (self.selection.contains_path(path) || self.selection.has_descendant_of(path))
                && !self.directory_permissions.contains_key(path)
                && let Ok(entry) = comparer.cursor.open_entry(path)
                && let Ok(Some(state)) = entry.as_entry().find_state()
                && state.is_directory()
                && (state.lacks_owner_permissions(libc::S_IXUSR) || !comparer.history.is_only_ancestor(objects))
                && self.add_permissions(entry.as_entry(), &state, 0o700).unwrap_or_default()
            {
                self.directory_permissions.insert(path.into(), state.permissions());
                has_changed = true;
            }
            Ok(())
        })?;
        Ok(has_changed)
    }

    /// Moves renamed files and directories back if their old path is free. The later passes would give the same tree,
    /// but file by file and through the store.
    fn reverse_renames(&mut self, comparer: &Comparer) -> io::Result<()> {
        let history = &comparer.history;
        history.walk_paths(WalkOrder::ParentsFirst, |PathObjects { path, before, current }| {
            if let (Some(object), None) = (before, current)
                && history.was_renamed(object)
                && let Some(current_path) = history.find_current_path(object)
                && self.selection.contains_path(path)
                && self.selection.contains_path(&current_path)
                && let Ok(source) = DirectoryCursor::default().open_entry(&current_path)
                && let Ok(destination) = DirectoryCursor::default().open_entry(path)
                && let (source, destination) = (source.as_entry(), destination.as_entry())
                && destination.find_state() == Ok(None)
            {
                let flags = RenameFlags::RENAME_NOREPLACE;
                let result = self.apply_change(Operation::Rename { source, destination, is_exchange: false }, || {
                    renameat2(source.directory, source.name, destination.directory, destination.name, flags)
                });
                if result.is_ok() {
                    (self.report_event)(RestoreEvent::Restored);
                }
            }
            Ok(())
        })
    }

    /// Removes what must not exist, or cannot be restored in place. Returns whether that included a file from before
    /// the range.
    fn remove_paths(&mut self, comparer: &Comparer) -> io::Result<bool> {
        let mut has_removed_original = false;
        let mut remaining_objects = FxHashSet::default();
        comparer.history.walk_paths(WalkOrder::ParentsFirst, |PathObjects { before, current, .. }| {
            let has_added_link = |object: &_| comparer.history.has_flag(*object, ObjectFlags::HAS_ADDED_LINK);
            remaining_objects.extend(current.filter(|_| before == current).filter(has_added_link));
            Ok(())
        })?;
        comparer.history.walk_paths(WalkOrder::ChildrenFirst, |objects| {
            (self.report_event)(RestoreEvent::Progress);
            if objects.current.is_none() && comparer.cursor.find_state(objects.path) == Ok(None) {
                return Ok(());
            }
            // This directory can stay and take the metadata of another, while its own is needed at its old path.
            if objects.before != objects.current
                && [objects.before, objects.current].iter().all(|object| comparer.history.is_directory(*object))
                && self.selection.contains_path(objects.path)
                && let Ok(path_fd) = comparer.cursor.open_path_fd(objects.path)
            {
                self.save_file(path_fd.as_fd(), objects.path, false)?;
            }
            let Some(difference) = self.selection.compare_path(comparer, objects)? else { return Ok(()) };
            let Some(live) = difference.live else { return Ok(()) };
            if difference.is_lost() || is_restorable_in_place(objects, &difference) {
                return Ok(());
            }
            let has_remaining_link = objects.current.is_some_and(|object| remaining_objects.contains(&object));
            let result = self.remove_path(comparer, objects, &live, has_remaining_link);
            has_removed_original |= result.is_ok()
                && objects.current.is_some_and(|object| !comparer.history.has_flag(object, ObjectFlags::CREATED));
            match result {
                Ok(()) if difference.before.is_none() => (self.report_event)(RestoreEvent::Restored),
                Ok(()) => {}
                // The directory has entries that are not the run's, or that could not be removed.
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                Err(error) if difference.before.is_none() => {
                    (self.report_event)(RestoreEvent::Failed(objects.path, error))
                }
                // The next pass reports the path.
                Err(error) => log::debug!("cannot remove {}: {error}", crate::text::Escaped(objects.path)),
            }
            Ok(())
        })?;
        Ok(has_removed_original)
    }

    fn remove_path(
        &mut self,
        comparer: &Comparer,
        objects: PathObjects,
        live: &FileState,
        has_remaining_link: bool,
    ) -> io::Result<()> {
        let entry = comparer.cursor.open_entry(objects.path)?;
        let entry = entry.as_entry();
        // This path can be the only known way to the other links, which the earlier restore has changed too.
        if let Some(object) = objects.current.filter(|_| live.has_other_links())
            && comparer.history.has_flag(object, ObjectFlags::MOVED_FROM_STORE | ObjectFlags::HAS_FINAL_STATE)
            && let Some(preimage) = comparer.load_preimage(object)?
        {
            self.restore_inode(comparer, objects.path, &preimage, false)?;
        }
        // A link in the store would keep the link count of the original file raised.
        let is_export = live.has_other_links() && has_remaining_link && !self.writer.is_regenerable(objects.path);
        let flags = if live.is_directory() { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        self.apply_change(Operation::Remove { entry, is_export }, || unlinkat(entry.directory, entry.name, flags))?;
        self.directory_permissions.remove(objects.path);
        Ok(())
    }

    fn create_paths(&mut self, comparer: &Comparer) -> io::Result<()> {
        comparer.cursor.clear_cache();
        comparer.history.walk_paths(WalkOrder::ParentsFirst, |objects| {
            if objects.before.is_none() {
                return Ok(());
            }
            let mut difference = self.selection.compare_path(comparer, objects)?;
            // The history does not have the steps of this pass, one of which can have taken the inode from the store.
            if let Some(Difference { before: Some(preimage), .. }) = &mut difference
                && let Some(linked_path) = self.linked_paths.get(&preimage.object)
            {
                preimage.current_path = Some(linked_path.clone());
            }
            let Some(difference @ Difference { before: Some(preimage), .. }) = &difference else {
                // A directory that was opened up has its original mode now, if it does not differ.
                if comparer.history.is_directory(objects.before) && self.selection.contains_path(objects.path) {
                    self.directory_permissions.remove(objects.path);
                }
                return Ok(());
            };
            if difference.is_lost() {
                (self.report_event)(RestoreEvent::Lost(objects.path));
                return Ok(());
            }
            let result = match difference.live {
                Some(_) if is_restorable_in_place(objects, difference) => {
                    self.restore_inode(comparer, objects.path, preimage, false)
                }
                Some(_) => Err(Errno::EEXIST.into()),
                None => self.create_path(comparer, objects.path, preimage),
            };
            match result {
                Ok(()) => (self.report_event)(RestoreEvent::Restored),
                Err(error) => (self.report_event)(RestoreEvent::Failed(objects.path, error)),
            }
            Ok(())
        })
    }

    /// Puts the original inode at `path` if it still exists, and otherwise a new one. Then restores that inode.
    fn create_path(&mut self, comparer: &Comparer, path: &Path, preimage: &Preimage) -> io::Result<()> {
        let entry = comparer.cursor.open_entry(path)?;
        let entry = entry.as_entry();
        let has_other_links = preimage.state.has_other_links();
        let is_moved = preimage.removed_inode.is_some_and(|(blob, removal_offset)| {
            self.apply_change(Operation::MoveBlob { entry, removal_offset }, || comparer.blobs.move_blob(blob, entry))
                .is_ok()
        });
        let is_linked = |source_path: &PathBuf| has_other_links && self.link_path(source_path, entry).is_ok();
        if !is_moved && !preimage.current_path.as_ref().is_some_and(is_linked) {
            self.create_inode(comparer, entry, preimage)?;
        }
        if has_other_links {
            self.linked_paths.entry(preimage.object).or_insert_with(|| path.into());
        }
        if is_moved && preimage.is_removed_inode_intact {
            return Ok(());
        }
        self.restore_inode(comparer, path, preimage, true)
    }

    fn link_path(&self, source_path: &Path, entry: Entry) -> io::Result<()> {
        let source = DirectoryCursor::default().open_entry(source_path)?;
        let (source, path_fd) = (source.as_entry(), source.as_entry().open_path_fd()?);
        let file = OpenFile { path_fd: path_fd.as_fd(), path: Some(source_path) };
        self.apply_change(Operation::Link { source: file, destination: Some(entry) }, || {
            linkat(source.directory, source.name, entry.directory, entry.name, AtFlags::empty())
        })
    }

    /// The inode is private until [`Self::restore_inode`] sets its mode.
    fn create_inode(&self, comparer: &Comparer, entry: Entry, preimage: &Preimage) -> io::Result<()> {
        let Entry { directory, name, .. } = entry;
        let operation = Operation::Create { entry, is_directory: preimage.state.is_directory() };
        let open_source = || open_contents(comparer.open_preimage(preimage)?.as_fd());
        match preimage.state.file_type() {
            libc::S_IFDIR => self.apply_change(operation, || mkdirat(directory, name, Mode::S_IRWXU)),
            libc::S_IFLNK => {
                let target = open_source()?.into_bytes()?;
                self.apply_change(operation, || symlinkat(&*target, directory, name))
            }
            libc::S_IFREG => {
                let (mut source, mut file) = (open_source()?, None);
                let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
                self.apply_change(operation, || {
                    openat(directory, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(|fd| file = Some(File::from(fd)))
                })?;
                file.map_or(Ok(()), |file| source.copy_to(&file))
            }
            file_type @ (libc::S_IFIFO | libc::S_IFSOCK) => self.apply_change(operation, || {
                mknodat(directory, name, SFlag::from_bits_retain(file_type), Mode::S_IRUSR, 0)
            }),
            _ => Err(io::Error::other("a device node cannot be created again")),
        }
    }

    /// Restores the contents and the metadata of the existing inode at `path`.
    fn restore_inode(&mut self, comparer: &Comparer, path: &Path, preimage: &Preimage, is_new: bool) -> io::Result<()> {
        let entry = comparer.cursor.open_entry(path)?;
        let (entry, original) = (entry.as_entry(), &preimage.state);
        let mut live = FileState::from_entry(entry.directory, entry.name)?;
        let is_written = matches!(preimage.contents, SavedContents::Copied(_));
        if is_new
            && !is_written
            && !live.is_directory()
            && preimage.attributes.is_none()
            && live.is_same_version(original)
        {
            return Ok(());
        }
        if live.file_type() != original.file_type() {
            return Err(Errno::EEXIST.into());
        }
        let path_fd = entry.open_path_fd()?;
        let path_fd = path_fd.as_fd();
        self.save_file(path_fd, path, false)?;
        if !live.is_symlink() {
            self.add_permissions(entry, &live, if live.is_directory() { 0o700 } else { 0o600 })?;
        }
        if is_written && live.is_regular() && !comparer.has_original_contents(preimage, path, &live) {
            let mut source = open_contents(comparer.open_preimage(preimage)?.as_fd())?;
            self.save_file(path_fd, path, true)?;
            source.copy_to(&File::options().write(true).truncate(true).open(sys::get_proc_fd_path(path_fd))?)?;
        }
        if (live.uid, live.gid) != (original.uid, original.gid) {
            match fchownat(path_fd, "", Some(original.uid.into()), Some(original.gid.into()), AtFlags::AT_EMPTY_PATH) {
                // Only root can give a file away. A copy must then not be set-id for this user.
                Err(Errno::EPERM) if original.mode & (libc::S_ISUID | libc::S_ISGID) == 0 || live.is_directory() => {}
                result => result?,
            }
        }
        if let Some(attributes) =
            preimage.attributes.as_ref().filter(|_| !comparer.has_original_attributes(preimage, path))
        {
            write_attributes(path_fd, attributes)?;
        }
        live = FileState::from_fd(path_fd)?;
        if live.is_directory() {
            self.directory_permissions.insert(path.into(), original.permissions());
            return Ok(());
        }
        if live.permissions() != original.permissions() && !live.is_symlink() {
            set_permissions(path_fd, original.permissions())?;
        }
        if live.size == original.size && live.modification_time != original.modification_time {
            let (seconds, nanoseconds) = original.modification_time;
            match sys::set_times(path_fd, &[TimeSpec::UTIME_OMIT, TimeSpec::new(seconds, nanoseconds.into())]) {
                // Another user's file can be writable.
                Err(Errno::EPERM) => {}
                result => result?,
            }
        }
        Ok(())
    }

    /// Children come first, because a mode can make a directory unsearchable. The journal has the earlier modes.
    fn set_directory_permissions(&mut self) {
        let cursor = DirectoryCursor::default();
        for (path, permissions) in std::mem::take(&mut self.directory_permissions).into_iter().rev() {
            let Ok(path_fd) = cursor.open_path_fd(&path) else { continue };
            if FileState::from_fd(path_fd.as_fd())
                .is_ok_and(|live| live.is_directory() && live.permissions() != permissions)
                && let Err(errno) = set_permissions(path_fd.as_fd(), permissions)
            {
                (self.report_event)(RestoreEvent::Failed(&path, errno.into()));
            }
        }
    }
}

/// Writing in place also restores the other hard links of an inode.
fn is_restorable_in_place(objects: PathObjects, difference: &Difference) -> bool {
    let (Some(before), Some(live)) = (&difference.before, difference.live) else { return false };
    let is_same_inode = objects.before == objects.current;
    live.file_type() == before.state.file_type()
        && (live.is_directory()
            || is_same_inode && (live.is_regular() || difference.has_same_contents)
            || difference.has_same_contents && before.is_lost())
}
