//! `export` and `import`.

use lapin::types::AMQPValue;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::*;

fn line(number: usize, body: &str) -> String {
    let (id, due) = (format!("{number:032x}"), now_ms() + HOUR);
    let line = json!({
        "version": 1, "id": id, "due_ms": due, "vhost": "elsewhere", "exchange": "amq.default", "routing_key": "q",
        "properties": "AAA=", "body": body,
    });
    format!("{line}\n")
}

fn by_id(mut lines: Vec<Value>) -> Vec<Value> {
    for line in &mut lines {
        line.as_object_mut().unwrap().retain(|field, _| field != "line" && field != "last");
    }
    lines.sort_by_key(|line| line["id"].to_string());
    lines
}

#[tokio::test]
async fn a_backup_of_a_running_sidecar_restores_the_same_messages_once() {
    let (mut scene, operator) = scene().await;
    let large: Vec<u8> = (0..3_000_001u32).map(|index| (index % 251) as u8).collect();
    let binary = AMQPValue::ByteArray(b"\xff\0"[..].into());
    let original = message("订单").key("k").header("binary", binary.clone()).routing_key("a.b");
    scene.client.send_all([original.delay(HOUR), message(large.clone()).routing_key("a.b").delay(2 * HOUR)]).await;
    scene.client.send(message("parked").header("x-delay", text("abc"))).await;
    let backup = operator.run("export").await;
    let lines = by_id(backup.assert(0, &[]).json_lines());
    assert_eq!(lines.len(), 3);
    for line in &backup.json_lines() {
        schema::assert_valid(&operator.openapi, &json!({"$ref": "#/components/schemas/ExportLine"}), line);
    }
    assert_eq!(operator.run("export --key k").await.json_lines().len(), 1);
    let listed = operator.get("/messages").await;

    // The disk is lost, and the sidecar starts anew under its old name.
    scene.holdover.stop().await;
    scene.settings = scene.settings.clone().set("data-dir", &scratch_path("data"));
    scene.start_again().await;
    let operator = Operator::of(&scene.holdover, &scene.settings).await;
    operator.feed("import --vhost other", &backup.stdout).await.assert(0, &["Imported 0", "3 left out"]);
    operator.feed("import", &backup.stdout).await.assert(0, &["Imported 3 messages."]);
    operator.feed("import", &backup.stdout).await.assert(0, &["Imported 0 messages; 3 already there"]);
    assert_eq!(operator.get("/messages").await, listed);
    assert!(by_id(operator.run("export").await.json_lines()) == lines);

    scene.client.send(message("yields").key("k").header("x-delay-action", text("keep"))).await;
    operator.run("release --approve").await.assert(0, &["Released 2"]);
    let arrival = scene.inbox.expect("订单").await;
    assert_eq!((arrival.header("binary"), arrival.routing_key.as_str()), (Some(&binary), "a.b"));
    assert_eq!(listed["messages"][1]["id"], arrival.id());
    assert!(scene.inbox.next().await.body == large);
}

#[tokio::test]
async fn a_bad_line_is_named_by_its_number_in_the_whole_file() {
    let (_scene, operator) = scene().await;
    // Several of the parts in which the command sends a file.
    let good: String = (1..=1000).map(|number| line(number, &"AAAA".repeat(1500))).collect();
    let file = format!("\u{feff}{}\n{}{}", good.replace('\n', "\r\n"), line(1001, "?"), line(1002, ""));
    operator.feed("import", file.as_bytes()).await.assert(1, &["line 1002", "body is not base64"]);
    assert_eq!(operator.get("/stats").await["pending"], 1000);

    let mended = operator.feed("import --output json", file.replace('?', "").as_bytes()).await.json();
    assert_eq!(json!([mended["imported"], mended["skipped"]]), json!([2, 1000]));
    let whole = line(1003, "");
    assert_eq!(operator.call(Method::POST, "/import", &whole[..whole.len() / 2]).await.0, 422);
    assert_eq!(operator.call(Method::POST, "/import", whole.trim()).await.1["imported"], 1);
}

#[tokio::test]
async fn an_export_is_of_one_moment_and_a_broken_one_is_an_error() {
    let (mut scene, operator) = scene().await;
    // More than the sockets between them can hold.
    let file: String = (1..=400).map(|number| line(number, &"AAAA".repeat(15_000))).collect();
    let fill = async || {
        operator.feed("import", file.as_bytes()).await.assert(0, &["Imported 400"]);
    };
    fill().await;
    let export = operator.request(Method::GET, "/export").send().await.unwrap();
    operator.run("export").await.assert(1, &["another export"]);
    assert_eq!(operator.post("/purge?vhost=elsewhere&approve=true").await["count"], 400);
    assert_eq!(export.text().await.unwrap().lines().count(), 400);

    fill().await;
    let export = operator.request(Method::GET, "/export").send().await.unwrap();
    scene.holdover.kill().await;
    assert!(export.bytes().await.is_err());
}

#[tokio::test]
async fn a_file_that_was_cut_short_is_imported_and_reported_and_a_filtered_one_is_no_error() {
    let (_scene, operator) = scene().await;
    let file: String = (1..=4).map(|number| line(number, "")).collect();
    operator.feed("import", file.as_bytes()).await.assert(0, &["Imported 4"]);
    let backup = String::from_utf8(operator.run("export").await.stdout).unwrap();
    let lines: Vec<_> = backup.split_inclusive('\n').collect();
    assert_eq!(operator.post("/purge?vhost=elsewhere&approve=true").await["count"], 4);
    let import = async |text: &str| operator.feed("import", text.as_bytes()).await;

    import(&[lines[0], &lines[1][..40]].concat()).await.assert(1, &["line 2", "cut short"]);
    import(&lines[..2].concat()).await.assert(1, &["Imported 1 message; 1 already", "cut short after line 2"]);
    import(lines[2]).await.assert(0, &["Imported 1", "filtered"]);
    import("").await.assert(0, &["Imported 0", "empty"]);
    let whole = import(&backup).await;
    assert_eq!((whole.exit.code, &*whole.exit.output), (Some(0), "Imported 1 message; 3 already there.\n"));
}

/// Speaks HTTP/1.0, in which an answer ends with its connection, and drops what follows an export's first line.
async fn cutting_proxy(listener: TcpListener, sidecar: String) {
    while let Ok((client, _)) = listener.accept().await {
        let (mut client, mut request, mut answer) = (BufReader::new(client), String::new(), String::new());
        while !request.ends_with("\r\n\r\n") && client.read_line(&mut request).await.unwrap() > 0 {}
        let mut server = TcpStream::connect(&sidecar).await.unwrap();
        server.write_all(request.replace("HTTP/1.1", "HTTP/1.0").as_bytes()).await.unwrap();
        server.read_to_string(&mut answer).await.unwrap();
        client.write_all(answer.split_inclusive("\"}\n").next().unwrap().as_bytes()).await.unwrap();
    }
}

#[tokio::test]
async fn an_export_that_a_proxy_ends_early_fails_and_shows_it() {
    let (_scene, operator) = scene().await;
    operator.feed("import", (line(1, "") + &line(2, "")).as_bytes()).await.assert(0, &["Imported 2"]);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let export = format!("export --url http://{}", listener.local_addr().unwrap());
    tokio::spawn(cutting_proxy(listener, operator.address.clone()));

    let backup = operator.run(&export).await;
    assert_eq!(backup.assert(1, &["the export is incomplete"]).json_lines().len(), 1);
    operator.feed("import", &backup.stdout).await.assert(1, &["cut short after line 1"]);
}
