//! From an archive's path or URL to its object store.

use std::{path::Path, str::FromStr, sync::Arc, time::Duration};

use lockstead_core::{Error, ErrorKind, Result};
use lockstead_sqlite::journal::file_error;
use object_store::{
    ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder,
    local::LocalFileSystem,
    path::Path as ObjectPath,
    prefix::PrefixStore,
};
use url::Url;

use super::bucket::Bucket;

const SCHEMES: [&str; 3] = ["s3", "gs", "az"];
const FORMS: &str =
    "an archive is a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX";

pub(super) fn is_url(location: &str) -> bool {
    let scheme = location.trim().split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    scheme.is_some_and(|scheme| SCHEMES.contains(&scheme.as_str()))
}

/// Blocks.
pub(super) fn open(location: &str) -> Result<Bucket> {
    let location = location.trim();
    let path = location.strip_prefix("file://").or(location.strip_prefix("file:"));
    // A mistyped URL must not become a folder, and may hold a password.
    let has_scheme = location.split_once(':').is_some_and(|(scheme, _)| !scheme.contains('/'));
    match path {
        Some(path) => open_folder(path.as_ref()),
        None if is_url(location) => open_url(location),
        None if has_scheme || location.is_empty() => Err(Error::invalid(FORMS)),
        None => open_folder(location.as_ref()),
    }
}

/// A folder that is not there yet is an empty archive. Its parent must be, or else a mistyped path
/// or a volume that is not mounted would pass for one.
fn open_folder(path: &Path) -> Result<Bucket> {
    let resolve = || {
        let path = std::path::absolute(path)?;
        match (path.canonicalize(), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == std::io::ErrorKind::NotFound => {
                Ok(parent.canonicalize()?.join(name))
            }
            (resolved, _) => resolved,
        }
    };
    let folder = resolve().map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => Error::new(
            ErrorKind::NotFound,
            format!("the folder that {} would be in does not exist", path.display()),
        ),
        _ => file_error(path, error),
    })?;
    if folder.exists() && !folder.is_dir() {
        return Err(Error::invalid(format!("{} is a file; {FORMS}", path.display())));
    }
    let root = ObjectPath::from_absolute_path(&folder).map_err(|error| {
        Error::invalid(format!("{} cannot be an archive: {error}", path.display()))
    })?;
    let objects = PrefixStore::new(LocalFileSystem::new().with_fsync(true), root);
    Ok(Bucket::new(Arc::new(objects), folder.display().to_string(), Some(folder)))
}

fn open_url(location: &str) -> Result<Bucket> {
    let is_plain = |url: &Url| {
        let has_login = !url.username().is_empty() || url.password().is_some();
        !has_login && url.port().is_none() && url.query().is_none() && url.fragment().is_none()
    };
    let url = Url::parse(location).ok().filter(is_plain);
    let parts = url.as_ref().and_then(|url| {
        let bucket = url.host_str().filter(|bucket| !bucket.is_empty())?;
        Some((url.scheme(), bucket, ObjectPath::from_url_path(url.path()).ok()?))
    });
    let (scheme, bucket, root) = parts.ok_or_else(|| {
        Error::invalid(format!(
            "{FORMS}; the endpoint and the credentials come from the environment"
        ))
    })?;
    let name = format!("{scheme}://{bucket}/{root}").trim_end_matches('/').to_owned();

    // The archiver and the follower try again by themselves, and meanwhile say what is wrong.
    let retry = RetryConfig {
        max_retries: 5,
        retry_timeout: Duration::from_secs(15),
        ..RetryConfig::default()
    };
    let built = match scheme {
        "s3" => {
            let builder = settings("AWS_")?
                .fold(AmazonS3Builder::from_env(), |builder, (key, value)| {
                    builder.with_config(key, value)
                });
            check_endpoint(&builder)?;
            builder.with_bucket_name(bucket).with_retry(retry).build().map(shared)
        }
        "gs" => settings("GOOGLE_")?
            .fold(GoogleCloudStorageBuilder::from_env(), |builder, (key, value)| {
                builder.with_config(key, value)
            })
            .with_bucket_name(bucket)
            .with_retry(retry)
            .build()
            .map(shared),
        _ => settings("AZURE_")?
            .fold(MicrosoftAzureBuilder::from_env(), |builder, (key, value)| {
                builder.with_config(key, value)
            })
            .with_container_name(bucket)
            .with_retry(retry)
            .build()
            .map(shared),
    };
    let objects = built.map_err(|error| {
        // A complaint about a setting may quote it.
        let message = variables().fold(error.to_string(), |message, (name, value)| {
            if is_secret(&name) && !value.is_empty() {
                message.replace(&value, &format!("${name}"))
            } else {
                message
            }
        });
        Error::invalid(format!("{name}: {message}"))
    })?;
    Ok(Bucket::new(Arc::new(PrefixStore::new(objects, root)), name, None))
}

fn shared(objects: impl ObjectStore) -> Arc<dyn ObjectStore> {
    Arc::new(objects)
}

/// The environment, without the line ends that come with values read from files.
fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| {
        Some((name.into_string().ok()?, value.to_str()?.trim().to_owned()))
    })
}

fn is_secret(variable: &str) -> bool {
    ["AWS_", "GOOGLE_", "AZURE_"].iter().any(|prefix| variable.starts_with(prefix))
        && ["KEY", "SECRET", "TOKEN"].iter().any(|word| variable.contains(word))
}

/// The variables that configure one kind of store.
fn settings<Key: FromStr>(prefix: &str) -> Result<impl Iterator<Item = (Key, String)>> {
    let mut settings = Vec::new();
    for (name, value) in variables().filter(|(name, _)| name.starts_with(prefix)) {
        let Ok(key) = name.to_ascii_lowercase().parse() else { continue };
        // Only Google's key is JSON. Any other may become a header, where `object_store` would panic.
        if prefix != "GOOGLE_" && value.contains(char::is_control) {
            return Err(Error::invalid(format!(
                "{name} has a line break or another control character"
            )));
        }
        settings.push((key, value));
    }
    Ok(settings.into_iter())
}

/// Refuses an endpoint that no request could go to, since those fail without saying why.
fn check_endpoint(builder: &AmazonS3Builder) -> Result<()> {
    let setting = |key: AmazonS3ConfigKey| builder.get_config_value(&key);
    let Some(endpoint) =
        setting(AmazonS3ConfigKey::S3Endpoint).or(setting(AmazonS3ConfigKey::Endpoint))
    else {
        return Ok(());
    };
    let allows_http = setting(AmazonS3ConfigKey::Client(object_store::ClientConfigKey::AllowHttp));
    match Url::parse(&endpoint).as_ref().map(Url::scheme) {
        Ok("http") if allows_http.is_none_or(|allowed| allowed == "false") => Err(Error::invalid(
            "the S3 endpoint is plain HTTP, which shows the store's data to the network; set AWS_ALLOW_HTTP=true to allow that",
        )),
        Ok("http" | "https") => Ok(()),
        _ => Err(Error::invalid(
            "the S3 endpoint, as in AWS_ENDPOINT_URL, must be http[s]://HOST[:PORT]",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_neither_a_folder_nor_a_plain_url_is_refused_and_not_repeated() {
        for location in [
            "",
            "s3:/b",
            "s3://",
            "s4://b/hunter2",
            "s3://u:hunter2@b/p",
            "s3://b/p?key=hunter2",
            "s3://host:9000/b",
        ] {
            let error = open(location).err().unwrap().to_string();
            assert!(error.starts_with(FORMS) && !error.contains("hunter2"), "{location}: {error}");
        }
    }

    #[test]
    fn a_new_folder_needs_its_parent() {
        let parent = tempfile::tempdir().unwrap();
        let at = |name: &str| open(parent.path().join(name).to_str().unwrap());
        assert!(at("new archive #1/").unwrap().name().ends_with("/new archive #1"));
        assert_eq!(at("unmounted/new").err().unwrap().kind(), ErrorKind::NotFound);
    }
}
