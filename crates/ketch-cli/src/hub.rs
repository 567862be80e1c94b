//! Downloads from the Hugging Face hub, into the cache that its own tools use.
//!
//! The crate `hf-hub` does this too, but brings an asynchronous runtime and a storage client that outweigh all of Ketch.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::files;

const PATIENCE: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: usize = 5;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

struct Repository {
    name: String,
    folder: PathBuf,
    endpoint: String,
    token: Option<String>,
    agent: Agent,
}

/// One version of a file.
struct Version {
    commit: String,
    etag: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether a path stays within the folder that it is joined to.
fn is_plain(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// The file `OWNER/REPO/PATH` as its main branch has it, with its external data beside it.
pub fn fetch(name: &str) -> Result<PathBuf> {
    let split = name.match_indices('/').nth(1).filter(|_| is_plain(name));
    let (split, _) = split.ok_or_else(|| anyhow!("\"hf:{name}\" is not of the form hf:OWNER/REPO/PATH"))?;
    let (repository, file) = (Repository::new(&name[..split])?, &name[split + 1..]);
    repository.fetch_model(file).with_context(|| format!("cannot download \"hf:{name}\""))
}

impl Repository {
    fn new(name: &str) -> Result<Self> {
        let user =
            || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(user()?.join("huggingface")));
        let cache = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home.as_ref()?.join("hub")));
        #[allow(deprecated, reason = "the other provider adds only post-quantum keys, and minutes of building")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder().tls_config(tls.build()).http_status_as_error(false);
        Ok(Self {
            name: name.to_owned(),
            folder: cache
                .context("there is no home folder: set HF_HOME")?
                .join(format!("models--{}", name.replace('/', "--"))),
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            token: variable("HF_TOKEN").or_else(|| fs::read_to_string(home?.join("token")).ok()),
            agent: config.timeout_connect(Some(PATIENCE)).timeout_recv_response(Some(PATIENCE)).build().into(),
        })
    }

    fn fetch_model(&self, file: &str) -> Result<PathBuf> {
        let reference = self.folder.join("refs/main");
        let cached = fs::read_to_string(&reference).map(|commit| self.snapshot(commit.trim(), file));
        let cached = cached.ok().filter(|path| path.exists());
        if variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase()))
        {
            return cached.context("it is not in the cache, and HF_HUB_OFFLINE is set");
        }
        let version = match (self.look_up("main", file), cached) {
            (Err(error), Some(cached)) => {
                tracing::info!("using the cached {file:?}, since {error:#}");
                return Ok(cached);
            }
            (version, _) => version?,
        };
        let model = self.download(&version, file)?;
        for location in locations(&fs::read(&model)?) {
            let data = format!("{}{location}", &file[..file.rfind('/').map_or(0, |slash| slash + 1)]);
            if !self.snapshot(&version.commit, &data).exists() {
                self.download(&self.look_up(&version.commit, &data)?, &data)?;
            }
        }
        // Last, so that what it names is whole.
        if fs::read_to_string(&reference).ok().as_ref() != Some(&version.commit) {
            fs::create_dir_all(self.folder.join("refs"))?;
            files::write(&reference, version.commit.as_bytes())?;
        }
        Ok(model)
    }

    fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let path = format!("/{}/resolve/{revision}/{file}", self.name);
        format!("{}{}", self.endpoint, utf8_percent_encode(&path, ESCAPED))
    }

    fn authorized<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        self.token
            .iter()
            .fold(request, |request, token| request.header("authorization", format!("Bearer {}", token.trim())))
    }

    /// Follows only redirects within the hub. One that leaves it, for a large file, already names the version.
    fn look_up(&self, revision: &str, file: &str) -> Result<Version> {
        let mut url = self.url(revision, file);
        for _ in 0..MOST_REDIRECTS {
            let request = self.authorized(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().with_context(|| format!("{} cannot be reached", self.endpoint))?;
            let header = |name| response.headers().get(name)?.to_str().ok();
            match response.status().as_u16() {
                300..=399 if let Some(path) = header("location").filter(|path| path.starts_with('/')) => {
                    url = format!("{}{path}", self.endpoint);
                }
                ..=399 => {
                    let etag = header("x-linked-etag")
                        .or(header("etag"))
                        .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
                    // They become names of files.
                    let is_digest =
                        |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
                    let both = header("x-repo-commit").filter(is_digest).zip(etag.filter(is_digest));
                    let (commit, etag) =
                        both.with_context(|| format!("{} does not answer as a hub does", self.endpoint))?;
                    return Ok(Version { commit: commit.to_owned(), etag: etag.to_owned() });
                }
                404 => bail!("the hub has no {file:?} in {}", self.name),
                401 | 403 => bail!("{} does not exist, or is private or gated and needs HF_TOKEN", self.name),
                _ => bail!("the hub answers {}", response.status()),
            }
        }
        bail!("the hub redirects without end")
    }

    fn download(&self, Version { commit, etag }: &Version, file: &str) -> Result<PathBuf> {
        let (blobs, link) = (self.folder.join("blobs"), self.snapshot(commit, file));
        if link.exists() {
            return Ok(link);
        } else if !blobs.join(etag).exists() {
            fs::create_dir_all(&blobs)?;
            let response = self.authorized(self.agent.get(self.url(commit, file))).call()?;
            ensure!(response.status().is_success(), "the hub answers {}", response.status());
            let style = ProgressStyle::with_template("downloading [{bar:30}] {bytes}/{total_bytes}, {bytes_per_sec}")?;
            let bar =
                ProgressBar::new(response.body().content_length().unwrap_or(0)).with_style(style.progress_chars("=> "));
            let mut partial =
                tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(&blobs)?;
            let copied = io::copy(&mut bar.wrap_read(response.into_body().into_reader()), &mut partial);
            bar.finish_and_clear();
            copied.and_then(|_| partial.as_file().sync_all())?;
            partial.persist(blobs.join(etag))?;
        }
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        match symlink(Path::new(&"../".repeat(file.split('/').count() + 1)).join("blobs").join(etag), &link) {
            // Another process may have been quicker.
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(link),
        }
    }
}

/// The files of external data that a model names. Each is the value of an entry whose key is `location`.
fn locations(model: &[u8]) -> Vec<&str> {
    const ENTRY: &[u8] = b"\x0a\x08location\x12";
    let value = |start: usize| {
        let (&length, rest) = model[start + ENTRY.len()..].split_first().filter(|(length, _)| **length < 0x80)?;
        str::from_utf8(rest.get(..length.into())?)
            .ok()
            .map(|path| path.trim_start_matches("./"))
            .filter(|path| is_plain(path))
    };
    memchr::memmem::find_iter(model, ENTRY).filter_map(value).collect()
}
