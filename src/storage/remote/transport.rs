//! Sends the requests of `object_store` through our client.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use http::HeaderValue;
use http::header::ACCEPT_ENCODING;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};

use super::odd_keys;
use crate::storage::network::{Client, Network, RequestFault};

#[derive(Clone, Debug)]
pub struct StoreConnector {
    for_store: StoreTransport,
    for_metadata: StoreTransport,
    /// Whether the library has found no other source of credentials than the machine's own service.
    pub asks_machine: Arc<AtomicBool>,
}

impl StoreConnector {
    pub fn new(network: &Network) -> Result<Self, RequestFault> {
        let through = |client| StoreTransport { client, accepts_gzip: false };
        Ok(Self {
            for_store: through(network.client()?),
            for_metadata: through(network.metadata_client()?),
            asks_machine: Arc::default(),
        })
    }

    /// Google unpacks an object with `Content-Encoding: gzip` for any other client, and then serves
    /// no ranges. Its stored bytes are a gzip file like any other.
    pub fn accepting_gzip(mut self) -> Self {
        self.for_store.accepts_gzip = true;
        self
    }
}

pub fn options() -> ClientOptions {
    ClientOptions::new().with_connect_timeout_disabled()
}

impl HttpConnector for StoreConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // The library puts a time-out into our options when it wants a metadata service.
        let is_for_metadata = options.get_config_value(&ClientConfigKey::ConnectTimeout).is_some();
        self.asks_machine.fetch_or(is_for_metadata, Relaxed);
        let transport = if is_for_metadata { &self.for_metadata } else { &self.for_store };
        Ok(HttpClient::new(transport.clone()))
    }
}

#[derive(Clone, Debug)]
struct StoreTransport {
    client: Client,
    accepts_gzip: bool,
}

#[async_trait]
impl HttpService for StoreTransport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let mut request = request.map(|body| body.as_bytes().cloned().unwrap_or_default());
        let mut query = request.uri().query().unwrap_or_default().split('&');
        let is_listing = query.any(|pair| ["list-type=2", "comp=list"].contains(&pair));
        if self.accepts_gzip && request.method().is_safe() && !is_listing {
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let fault = match self.client.execute(request).await {
            Ok(response) if !response.status().is_success() => response.into(),
            Ok(listing) if is_listing => return Ok(listing.map(|it| odd_keys::marked(it).into())),
            Ok(response) => return Ok(response.map(Into::into)),
            Err(fault) => fault,
        };
        Err(HttpError::new(HttpErrorKind::Unknown, fault))
    }
}

/// The fault of ours that `error` wraps. The library's own words for it would name the URL.
pub fn fault_of(error: object_store::Error) -> RequestFault {
    let mut causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let ours = causes.find_map(|cause| cause.downcast_ref::<RequestFault>());
    ours.cloned().unwrap_or_else(|| {
        RequestFault::Lasting(match error {
            object_store::Error::InvalidPath { source } => {
                format!("{source}: rename that object, or give a folder that does not hold it")
            }
            error => error.to_string(),
        })
    })
}
