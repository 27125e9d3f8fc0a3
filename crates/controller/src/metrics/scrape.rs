//! The metrics' present values, in the OpenMetrics text format.

use std::{collections::BTreeMap, fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::MetricType,
    registry::Registry,
};

use super::METRICS;
use crate::Controller;

struct Scrape(Arc<Controller>);

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for metric in if self.0.is_working() { METRICS } else { &METRICS[..1] } {
            let mut sums: BTreeMap<Vec<String>, f64> = BTreeMap::new();
            for (values, figure) in (metric.read)(&self.0) {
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
        }
        Ok(())
    }
}

pub(crate) fn renderer(controller: Arc<Controller>) -> impl Fn() -> String + Send + Sync {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Scrape(controller)));
    move || {
        let mut page = String::new();
        text::encode(&mut page, &registry).expect("a string takes any text");
        page
    }
}
