//! Prometheus metrics. Each feature reads its own from its caches at each scrape, so the leader speaks for every
//! node, also for one that is down, and no node opens a port. A label holds a fixed word or the name of something
//! that an administrator made, and never a message. Only a volume's usage names its PersistentVolume.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::MetricType,
    registry::Registry,
};
use runtime::events::Recorder;

/// The values of a metric's labels, and a figure. Figures with the same labels add up.
pub(crate) type Samples = Vec<(Vec<String>, f64)>;

#[derive(Clone, Copy)]
pub struct Description {
    /// A counter's name ends in `_total`.
    pub name: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

/// A metric of the feature `F`.
pub(crate) struct Metric<F> {
    pub(crate) description: Description,
    read: fn(&F) -> Samples,
}

impl<F> Metric<F> {
    pub(crate) const fn new(
        name: &'static str,
        labels: &'static [&'static str],
        help: &'static str,
        read: fn(&F) -> Samples,
    ) -> Self {
        Self { description: Description { name, labels, help }, read }
    }
}

const LEADER: Description = Description {
    name: "mountwright_leader",
    labels: &["version"],
    help: "1 on the controller that leads, and 0 on a standby, which has no other metric",
};
const EVENTS: Description = Description {
    name: "mountwright_events_total",
    labels: &["type", "reason"],
    help: "The Events that the controller has recorded, such as ProvisioningSucceeded and RotationFailed",
};
pub(crate) const OF_THE_PROCESS: [Description; 2] = [LEADER, EVENTS];

type Reader = Box<dyn Fn() -> Samples + Send + Sync>;

pub(crate) struct Metrics {
    /// This controller leads, and its caches are full.
    leading: AtomicBool,
    readers: Vec<(Description, Reader)>,
}

impl Metrics {
    pub(crate) fn new(events: Arc<Recorder>) -> Self {
        let count_events = move || {
            let counts = events.counts().into_iter();
            let type_of = |is_warning| if is_warning { "Warning" } else { "Normal" };
            counts
                .map(|((is_warning, reason), count)| (vec![type_of(is_warning).into(), reason.into()], count as f64))
                .collect()
        };
        Self { leading: AtomicBool::new(false), readers: vec![(EVENTS, Box::new(count_events))] }
    }

    pub(crate) fn add<F: Send + Sync + 'static>(&mut self, feature: &Arc<F>, metrics: &'static [Metric<F>]) {
        for metric in metrics {
            let feature = feature.clone();
            self.readers.push((metric.description, Box::new(move || (metric.read)(&feature))));
        }
    }

    pub(crate) fn set_leading(&self) {
        self.leading.store(true, Ordering::Relaxed);
    }

    /// Gives the present values, in the OpenMetrics text format.
    pub(crate) fn renderer(self: &Arc<Self>) -> impl Fn() -> String + Send + Sync + use<> {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.clone()));
        move || {
            let mut page = String::new();
            text::encode(&mut page, &registry).expect("a string takes any text");
            page
        }
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Metrics")
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let is_leading = self.leading.load(Ordering::Relaxed);
        encode(&mut encoder, &LEADER, vec![(vec![env!("CARGO_PKG_VERSION").into()], is_leading.into())])?;
        if is_leading {
            for (description, read) in &self.readers {
                encode(&mut encoder, description, read())?;
            }
        }
        Ok(())
    }
}

fn encode(encoder: &mut DescriptorEncoder, metric: &Description, samples: Samples) -> fmt::Result {
    let mut sums: BTreeMap<Vec<String>, f64> = BTreeMap::new();
    for (values, figure) in samples {
        *sums.entry(values).or_default() += figure;
    }
    let counter = metric.name.strip_suffix("_total");
    let kind = if counter.is_some() { MetricType::Counter } else { MetricType::Gauge };
    let mut family = encoder.encode_descriptor(counter.unwrap_or(metric.name), metric.help, None, kind)?;
    for (values, figure) in sums {
        let labels: Vec<(&str, String)> = metric.labels.iter().copied().zip(values).collect();
        let mut series = family.encode_family(&labels)?;
        match counter {
            Some(_) => series.encode_counter::<[(&str, &str); 0], _, f64>(&figure, None)?,
            None => series.encode_gauge(&figure)?,
        }
    }
    Ok(())
}
