//! One keeper's connection: reports come in, and orders go out. The two directions are independent,
//! because a keeper sends its last report just before it exits, when writing to it fails already.

use keeper::protocol::{self, Order, Report};
use tokio::{
    io::AsyncWriteExt,
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc::UnboundedReceiver,
};
use tokio_stream::StreamExt;
use tokio_util::codec::{FramedRead, LinesCodec};

/// Sends `orders` and passes on each report, until the last report has been read or a line is not valid.
pub(super) async fn exchange(stream: UnixStream, orders: UnboundedReceiver<Order>, on_report: impl FnMut(Report)) {
    let (reader, writer) = stream.into_split();
    let write = async {
        write_orders(writer, orders).await;
        std::future::pending().await
    };
    tokio::select! {
        () = read_reports(reader, on_report) => {}
        () = write => {}
    }
}

async fn read_reports(reader: OwnedReadHalf, mut on_report: impl FnMut(Report)) {
    let mut lines = FramedRead::new(reader, LinesCodec::new_with_max_length(protocol::LONGEST_LINE));
    while let Some(Ok(line)) = lines.next().await {
        let Ok(report) = serde_json::from_str::<Report>(&line) else { return };
        // The client's name becomes the name of a directory.
        if report.client.parse::<api::VolumeId>().is_err() {
            return;
        }
        on_report(report);
    }
}

/// Returning closes this direction, so a keeper that is still there connects again.
async fn write_orders(mut writer: OwnedWriteHalf, mut orders: UnboundedReceiver<Order>) {
    while let Some(order) = orders.recv().await {
        if writer.write_all(&protocol::to_line(&order)).await.is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    fn report(generation: u64) -> Report {
        Report { client: "a".into(), generation, ..Report::default() }
    }

    /// The generations that arrive from a keeper that has sent `reports` and exited, while an order waits for it.
    async fn received(reports: impl Iterator<Item = Report>) -> Vec<u64> {
        let (mut ours, mut keepers_end) = UnixStream::pair().unwrap();
        // Closing a socket that has unread data resets the connection.
        ours.write_all(b"\"Reload\"\n").await.unwrap();
        let lines: Vec<u8> = reports.flat_map(|report| protocol::to_line(&report)).collect();
        keepers_end.write_all(&lines).await.unwrap();
        drop(keepers_end);

        let (orders, outbox) = unbounded_channel();
        orders.send(Order::Dismiss).unwrap();
        let mut generations = Vec::new();
        exchange(ours, outbox, |report| generations.push(report.generation)).await;
        generations
    }

    #[tokio::test]
    async fn every_report_is_read_although_an_order_cannot_be_written() {
        assert_eq!(received((0..50).map(report)).await, Vec::from_iter(0..50));
    }

    #[tokio::test]
    async fn a_client_whose_name_is_a_path_ends_the_connection() {
        let reports = [report(1), Report { client: "../a".into(), ..report(2) }, report(3)];
        assert_eq!(received(reports.into_iter()).await, [1]);
    }
}
