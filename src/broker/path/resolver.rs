//! Resolves a path as the kernel would for the tracee. The result is a descriptor and its symlink-free path.

use crate::broker::path::locator::{PathLocator, parse_proc_pid};
use crate::broker::path::resolved::{
    PATH_FD_FLAGS, ResolvedEntry, ResolvedFile, ResolvedPath, get_file_type, is_normal_name,
};
use crate::broker::tracee::Tracee;
use crate::plan::seccomp::intercepted::PathArgument;
use crate::policy::normalize_path;
use crate::sys::procfs::has_protected_symlinks;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2, readlinkat};
use nix::sys::stat::{Mode, fstat, fstatat};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// The kernel's MAXSYMLINKS.
const MAX_SYMLINK_COUNT: u32 = 40;
/// The limit on the directories that one `openat2` resolves. It is below PATH_MAX.
const MAX_BATCH_BYTES: usize = 4000;

/// How a lookup treats the last component of a path.
#[derive(Clone, Copy)]
pub struct LookupOptions {
    pub follow_symlink: bool,
    /// A trailing slash fails with EISDIR, as it does under O_CREAT.
    pub will_create: bool,
}

#[derive(Debug)]
pub enum LookupResult {
    Found(ResolvedFile),
    /// The parent directory exists, and the last component does not.
    Missing(ResolvedEntry),
}

#[derive(Clone, Copy)]
pub struct PathResolver<'a> {
    tracee: &'a Tracee<'a>,
    locator: &'a PathLocator,
}

impl<'a> PathResolver<'a> {
    pub fn new(tracee: &'a Tracee<'a>, locator: &'a PathLocator) -> Self {
        Self { tracee, locator }
    }

    /// Resolves all but the last component of a path argument.
    pub fn resolve_entry_argument(&self, argument: PathArgument) -> nix::Result<ResolvedEntry> {
        let path = self.tracee.read_path(argument.path_index)?;
        self.start_walk(self.tracee.get_directory_fd(argument), path)?.resolve_entry()
    }

    /// Resolves all but the last component of `path`, from the directory `start` or else from the root.
    pub fn resolve_entry_from(&self, start: Option<OwnedFd>, path: Vec<u8>) -> nix::Result<ResolvedEntry> {
        self.start_walk_from(start, path)?.resolve_entry()
    }

    /// Resolves a path argument to an existing file. `at_flags` may have AT_EMPTY_PATH and AT_SYMLINK_NOFOLLOW.
    pub fn resolve_file_argument(&self, argument: PathArgument, at_flags: i32) -> nix::Result<ResolvedFile> {
        let path = self.tracee.read_path(argument.path_index)?;
        let directory_fd = self.tracee.get_directory_fd(argument);
        if path.is_empty() && at_flags & libc::AT_EMPTY_PATH != 0 {
            return self.resolve_descriptor(directory_fd);
        }
        self.look_up_existing(directory_fd, path, at_flags & libc::AT_SYMLINK_NOFOLLOW == 0)
    }

    /// Resolves `path` to an existing file, and follows a symlink in its last component.
    pub fn resolve_file(&self, directory_fd: i32, path: Vec<u8>) -> nix::Result<ResolvedFile> {
        self.look_up_existing(directory_fd, path, true)
    }

    pub fn look_up_path(&self, directory_fd: i32, path: Vec<u8>, options: LookupOptions) -> nix::Result<LookupResult> {
        self.start_walk(directory_fd, path)?.resolve_last_component(options)
    }

    pub fn resolve_descriptor(&self, fd: i32) -> nix::Result<ResolvedFile> {
        self.locate_file(self.tracee.open_path_fd(fd)?, Vec::new())
    }

    /// Finds the path of `path_fd`, which came from a descriptor of the tracee.
    pub fn locate_file(&self, path_fd: OwnedFd, aliases: Vec<PathBuf>) -> nix::Result<ResolvedFile> {
        let resolved = self.locator.get_fd_path(path_fd.as_fd())?.map(|path| ResolvedPath { path, aliases });
        if let Some(resolved) = &resolved {
            self.locator.deny_broker_procfs(path_fd.as_fd(), &resolved.path)?;
        }
        Ok(ResolvedFile { stat: fstat(&path_fd)?, path_fd, resolved, is_from_descriptor: true })
    }

    fn look_up_existing(&self, directory_fd: i32, path: Vec<u8>, follow_symlink: bool) -> nix::Result<ResolvedFile> {
        match self.look_up_path(directory_fd, path, LookupOptions { follow_symlink, will_create: false })? {
            LookupResult::Found(file) => Ok(file),
            LookupResult::Missing(_) => Err(Errno::ENOENT),
        }
    }

    fn start_walk(&self, directory_fd: i32, path: Vec<u8>) -> nix::Result<PathWalk<'a>> {
        let start = match path.first() {
            None => return Err(Errno::ENOENT),
            Some(b'/') => None,
            Some(_) => Some(self.tracee.open_path_fd(directory_fd)?),
        };
        self.start_walk_from(start, path)
    }

    fn start_walk_from(&self, directory: Option<OwnedFd>, path: Vec<u8>) -> nix::Result<PathWalk<'a>> {
        let directory_path = match &directory {
            Some(directory) => self.locator.get_directory_path(directory.as_fd())?,
            None => "/".into(),
        };
        Ok(PathWalk {
            resolver: *self,
            directory,
            directory_path,
            remaining: path,
            aliases: Vec::new(),
            symlink_count: 0,
            is_through_procfs: false,
        })
    }
}

/// The state of one resolution.
struct PathWalk<'a> {
    resolver: PathResolver<'a>,
    /// None at the root.
    directory: Option<OwnedFd>,
    directory_path: PathBuf,
    /// The unresolved part of the path, relative to `directory`.
    remaining: Vec<u8>,
    aliases: Vec<PathBuf>,
    symlink_count: u32,
    is_through_procfs: bool,
}

struct LastComponent {
    name: OsString,
    has_trailing_slash: bool,
}

/// The first component of `path`, and the rest from the slash after it.
fn split_first_component(path: &[u8]) -> (&[u8], &[u8]) {
    let path = &path[path.iter().take_while(|&&byte| byte == b'/').count()..];
    path.split_at(memchr::memchr(b'/', path).unwrap_or(path.len()))
}

fn has_component(path: &[u8]) -> bool {
    path.iter().any(|&byte| byte != b'/')
}

impl PathWalk<'_> {
    fn directory(&self) -> BorrowedFd<'_> {
        self.directory.as_ref().map_or(self.resolver.locator.root(), AsFd::as_fd)
    }

    /// Continues in `directory`, whose path cannot be derived from the components so far.
    fn enter_directory(&mut self, directory: OwnedFd) -> nix::Result<()> {
        self.directory_path = self.resolver.locator.get_directory_path(directory.as_fd())?;
        self.directory = Some(directory);
        Ok(())
    }

    /// Resolves every component of `remaining` but the last.
    fn resolve_parent(&mut self) -> nix::Result<LastComponent> {
        let how = OpenHow::new().flags(PATH_FD_FLAGS | OFlag::O_DIRECTORY).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
        let mut is_batching = true;
        loop {
            let path = std::mem::take(&mut self.remaining);
            let (name, mut rest) = split_first_component(&path);
            if !has_component(rest) {
                return Ok(LastComponent {
                    name: OsStr::from_bytes(name).into(),
                    has_trailing_slash: !rest.is_empty(),
                });
            }
            if name == b".." {
                // `directory` may have been renamed since it was entered.
                self.enter_directory(openat(self.directory(), "..", PATH_FD_FLAGS, Mode::empty())?)?;
                self.remaining = rest.into();
                continue;
            }
            // Most paths have no symlink and no `..`, and one syscall then resolves all their directories.
            let mut batch = Vec::with_capacity(path.len());
            batch.extend_from_slice(name);
            while let (next_name, next_rest) = split_first_component(rest)
                && is_batching
                && next_name != b".."
                && has_component(next_rest)
                && batch.len() + next_name.len() < MAX_BATCH_BYTES
            {
                batch.push(b'/');
                batch.extend_from_slice(next_name);
                rest = next_rest;
            }
            match openat2(self.directory(), &*batch, how) {
                Ok(directory) => {
                    let names = batch.split(|&byte| byte == b'/').filter(|name| name != b".");
                    self.directory_path.extend(names.map(OsStr::from_bytes));
                    self.directory = Some(directory);
                    self.remaining = rest.into();
                }
                Err(Errno::ELOOP) if batch.len() > name.len() => {
                    is_batching = false;
                    self.remaining = path;
                }
                Err(Errno::ELOOP) => {
                    is_batching = true;
                    if let Some(directory) = self.follow_symlink(OsStr::from_bytes(name), rest)? {
                        self.enter_directory(directory)?;
                    }
                }
                Err(errno) => return Err(errno),
            }
        }
    }

    /// Sets `remaining` to the target of the symlink `name`, followed by `rest`. A `/proc` magic link has no textual
    /// target, so its file is returned instead.
    fn follow_symlink(&mut self, name: &OsStr, rest: &[u8]) -> nix::Result<Option<OwnedFd>> {
        self.symlink_count += 1;
        if self.symlink_count > MAX_SYMLINK_COUNT {
            return Err(Errno::ELOOP);
        }
        let PathResolver { tracee, locator } = self.resolver;
        let is_proc_root = self.directory_path == Path::new("/proc");
        let target = match name.as_bytes() {
            b"self" if is_proc_root => tracee.get_pid()?.to_string().into_bytes(),
            b"thread-self" if is_proc_root => format!("{}/task/{}", tracee.get_pid()?, tracee.tid()).into_bytes(),
            _ if parse_proc_pid(&self.directory_path).is_some() => {
                locator.deny_broker_procfs(self.directory(), &self.directory_path)?;
                self.is_through_procfs = true;
                self.remaining = rest.into();
                return openat(self.directory(), name, PATH_FD_FLAGS, Mode::empty()).map(Some);
            }
            _ => {
                self.enforce_protected_symlinks(name)?;
                let unresolved = [name.as_bytes(), rest].concat();
                self.aliases.push(normalize_path(&self.directory_path.join(OsStr::from_bytes(&unresolved))));
                match readlinkat(self.directory(), name) {
                    // `name` has just been replaced by another file type, so it is looked up again.
                    Err(Errno::EINVAL) => name.as_bytes().into(),
                    target => target?.into_vec(),
                }
            }
        };
        self.is_through_procfs |= is_proc_root;
        if target.starts_with(b"/") {
            self.directory = None;
            self.directory_path = "/".into();
        }
        self.remaining = [&target, rest].concat();
        Ok(None)
    }

    /// Emulates `fs.protected_symlinks`: another user's symlink in a sticky, world-writable directory is not followed.
    fn enforce_protected_symlinks(&self, name: &OsStr) -> nix::Result<()> {
        const SHARED_DIRECTORY_BITS: u32 = libc::S_ISVTX | libc::S_IWOTH;
        let directory_stat = fstat(self.directory())?;
        if directory_stat.st_mode & SHARED_DIRECTORY_BITS != SHARED_DIRECTORY_BITS {
            return Ok(());
        }
        let owner = fstatat(self.directory(), name, AtFlags::AT_SYMLINK_NOFOLLOW)?.st_uid;
        let is_trusted_owner = owner == directory_stat.st_uid || owner == nix::unistd::geteuid().as_raw();
        if is_trusted_owner || !has_protected_symlinks() { Ok(()) } else { Err(Errno::EACCES) }
    }

    fn into_entry(mut self, last: LastComponent) -> nix::Result<ResolvedEntry> {
        let directory = match self.directory {
            Some(directory) => directory,
            None => openat(self.resolver.locator.root(), ".", PATH_FD_FLAGS, Mode::empty())?,
        };
        self.directory_path.push(&last.name);
        Ok(ResolvedEntry {
            directory,
            name: last.name,
            has_trailing_slash: last.has_trailing_slash,
            resolved: ResolvedPath { path: self.directory_path, aliases: self.aliases },
            is_through_procfs: self.is_through_procfs,
        })
    }

    fn resolve_entry(mut self) -> nix::Result<ResolvedEntry> {
        let last = self.resolve_parent()?;
        self.into_entry(last)
    }

    fn resolve_last_component(mut self, options: LookupOptions) -> nix::Result<LookupResult> {
        loop {
            let last = self.resolve_parent()?;
            let is_normal = is_normal_name(last.name.as_bytes());
            if options.will_create && last.has_trailing_slash && is_normal {
                // A directory that is not searchable gives EACCES first.
                return openat(self.directory(), ".", PATH_FD_FLAGS, Mode::empty()).and(Err(Errno::EISDIR));
            }
            let name = if last.name.is_empty() { ".".as_ref() } else { &*last.name };
            let path_fd = match openat(self.directory(), name, PATH_FD_FLAGS | OFlag::O_NOFOLLOW, Mode::empty()) {
                Err(Errno::ENOENT) => return self.into_entry(last).map(LookupResult::Missing),
                path_fd => path_fd?,
            };
            let stat = fstat(&path_fd)?;
            let is_followed = options.follow_symlink || last.has_trailing_slash;
            let file = if get_file_type(&stat) == libc::S_IFLNK && is_followed {
                let rest: &[u8] = if last.has_trailing_slash { b"/" } else { b"" };
                let Some(target) = self.follow_symlink(name, rest)? else { continue };
                self.resolver.locate_file(target, self.aliases)?
            } else if is_normal {
                let mut path = self.directory_path;
                path.push(name);
                self.resolver.locator.deny_broker_procfs(path_fd.as_fd(), &path)?;
                let resolved = Some(ResolvedPath { path, aliases: self.aliases });
                ResolvedFile { path_fd, stat, resolved, is_from_descriptor: false }
            } else {
                ResolvedFile { is_from_descriptor: false, ..self.resolver.locate_file(path_fd, self.aliases)? }
            };
            if last.has_trailing_slash && file.file_type() != libc::S_IFDIR {
                return Err(Errno::ENOTDIR);
            }
            return Ok(LookupResult::Found(file));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::test_support::HandlerFixture;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    const FOLLOW: LookupOptions = LookupOptions { follow_symlink: true, will_create: false };

    fn look_up(fixture: &HandlerFixture, path: &str, options: LookupOptions) -> nix::Result<LookupResult> {
        fixture.run_handler(0, [0; 6], |context| {
            context.resolver().look_up_path(fixture.workspace_fd(), path.into(), options)
        })
    }

    fn resolve_path(fixture: &HandlerFixture, path: &str, options: LookupOptions) -> ResolvedPath {
        match look_up(fixture, path, options).unwrap() {
            LookupResult::Found(file) => file.resolved.unwrap(),
            LookupResult::Missing(entry) => panic!("{} does not exist", entry.path().display()),
        }
    }

    #[test]
    fn dot_components_and_repeated_slashes_are_resolved() {
        let fixture = HandlerFixture::new(&[]);
        fixture.write_file("a/b/file", "");
        let resolved = resolve_path(&fixture, "./a//b/../b/./file", FOLLOW);
        assert_eq!(resolved.path.as_os_str(), fixture.path("a/b/file").as_os_str());
        assert!(resolved.aliases.is_empty());
    }

    #[test]
    fn each_followed_symlink_adds_an_alias() {
        let fixture = HandlerFixture::new(&[]);
        fixture.write_file("a/real/file", "");
        symlink("real", fixture.path("a/directory")).unwrap();
        symlink(fixture.path("a/directory/file"), fixture.path("link")).unwrap();
        let resolved = resolve_path(&fixture, "link", FOLLOW);
        assert_eq!(resolved.path, fixture.path("a/real/file"));
        assert_eq!(resolved.aliases, [fixture.path("link"), fixture.path("a/directory/file")]);
        let no_follow = LookupOptions { follow_symlink: false, ..FOLLOW };
        assert_eq!(resolve_path(&fixture, "link", no_follow).path, fixture.path("link"));
    }

    #[test]
    fn dangling_symlink_resolves_to_its_missing_target() {
        let fixture = HandlerFixture::new(&[]);
        symlink("target", fixture.path("link")).unwrap();
        let result = look_up(&fixture, "link", FOLLOW);
        assert!(matches!(result, Ok(LookupResult::Missing(entry)) if entry.path() == fixture.path("target")));
    }

    #[test]
    fn invalid_paths_fail_with_the_kernel_errno() {
        let fixture = HandlerFixture::new(&[]);
        fixture.write_file("file", "");
        symlink("loop", fixture.path("loop")).unwrap();
        let create = LookupOptions { will_create: true, ..FOLLOW };
        for (path, options, expected) in [
            ("", FOLLOW, Errno::ENOENT),
            ("missing/file", FOLLOW, Errno::ENOENT),
            ("file/", FOLLOW, Errno::ENOTDIR),
            ("file/child", FOLLOW, Errno::ENOTDIR),
            ("loop", FOLLOW, Errno::ELOOP),
            ("new/", create, Errno::EISDIR),
        ] {
            assert_eq!(look_up(&fixture, path, options).err(), Some(expected), "{path:?}");
        }
    }

    #[test]
    fn proc_directory_of_the_broker_is_denied() {
        let fixture = HandlerFixture::new(&[]);
        for path in ["/proc/self/environ", "/proc/thread-self/cwd/"] {
            assert_eq!(look_up(&fixture, path, FOLLOW).err(), Some(Errno::EACCES), "{path}");
        }
    }

    #[test]
    fn descriptor_resolves_to_the_last_path_of_an_unlinked_file_and_to_none_for_a_pipe() {
        let fixture = HandlerFixture::new(&[]);
        let file = std::fs::File::create(fixture.path("file")).unwrap();
        std::fs::remove_file(fixture.path("file")).unwrap();
        let (pipe, _writer) = std::io::pipe().unwrap();
        fixture.run_handler(0, [0; 6], |context| {
            let resolve = |fd| context.resolver().resolve_descriptor(fd).unwrap();
            assert_eq!(resolve(file.as_raw_fd()).path(), Some(&*fixture.path("file")));
            assert_eq!(resolve(pipe.as_raw_fd()).path(), None);
        });
    }
}
