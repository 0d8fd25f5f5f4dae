//! The kubelet's part: turns a container of a pod, with its Secrets and ConfigMaps, into a process.

use std::collections::BTreeMap;

use serde_json::Value;

use super::cluster::find;
use super::container::Container;
use super::tool::{items, string, strings};

pub struct Pod<'a> {
    /// A pod, or a template of one.
    pub template: &'a Value,
    /// Where its ConfigMaps and Secrets (with `stringData`) are looked up.
    pub objects: &'a [Value],
}

#[track_caller]
fn named<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
    items(list).iter().find(|item| item["name"] == name)
}

impl Pod<'_> {
    pub fn spec_of(&self, container: &str) -> &Value {
        named(&self.template["spec"]["containers"], container).unwrap()
    }

    /// Whether all of these labels are the pod's.
    pub fn matches(&self, selector: &Value) -> bool {
        let labels = &self.template["metadata"]["labels"];
        selector.as_object().unwrap().iter().all(|(name, value)| labels[name] == *value)
    }

    /// The number behind the name of one of Holdover's ports.
    pub fn port(&self, name: &Value) -> u16 {
        let port = named(&self.spec_of("holdover")["ports"], string(name)).unwrap();
        port["containerPort"].as_u64().unwrap().try_into().unwrap()
    }

    /// Where a port of a Service leads.
    pub fn behind(&self, service: &str, port: u16) -> u16 {
        let service = &find(self.objects, "Service", service)["spec"];
        assert!(self.matches(&service["selector"]));
        self.port(&items(&service["ports"]).iter().find(|entry| entry["port"] == port).unwrap()["targetPort"])
    }

    /// The port that a PodMonitor scrapes.
    pub fn scraped_by(&self, monitor: &Value) -> u16 {
        assert!(self.matches(&monitor["spec"]["selector"]["matchLabels"]));
        self.port(&monitor["spec"]["podMetricsEndpoints"][0]["port"])
    }

    pub fn env(&self, container: &str) -> BTreeMap<String, String> {
        let variable = |entry: &Value| {
            let value = match entry["valueFrom"].get("secretKeyRef") {
                Some(from) => &find(self.objects, "Secret", string(&from["name"]))["stringData"][string(&from["key"])],
                None => &entry["value"],
            };
            (string(&entry["name"]).into(), string(value).into())
        };
        items(&self.spec_of(container)["env"]).iter().map(variable).collect()
    }

    /// A container of Holdover's image, and the folders of its volumes by name.
    pub fn container(&self, name: &str) -> (Container, BTreeMap<String, String>) {
        let spec = self.spec_of(name);
        assert_eq!(spec["securityContext"]["readOnlyRootFilesystem"], true);
        let mut container = Container::of_image();
        if spec.get("command").is_some() {
            container.entrypoint = strings(&spec["command"]);
        }
        container.args = strings(&spec["args"]);
        container.env.extend(self.env(name));

        let mut folders = BTreeMap::new();
        for mount in items(&spec["volumeMounts"]) {
            let (name, at) = (string(&mount["name"]), string(&mount["mountPath"]));
            let folder = container.volume(at);
            // One that the pod does not list is a claim of its StatefulSet, and starts empty.
            if let Some(volume) = named(&self.template["spec"]["volumes"], name) {
                self.fill(&folder, volume);
            }
            if mount["readOnly"] == true {
                container.mount_read_only(&folder, at);
            }
            folders.insert(name.into(), folder);
        }
        (container, folders)
    }

    fn fill(&self, folder: &str, volume: &Value) {
        for source in items(&volume["projected"]["sources"]) {
            self.fill(folder, source);
        }
        for (field, kind, data) in [("configMap", "ConfigMap", "data"), ("secret", "Secret", "stringData")] {
            let Some(source) = volume.get(field) else { continue };
            let data = &find(self.objects, kind, string(source.get("secretName").unwrap_or(&source["name"])))[data];
            let write = |key: &str, path: &str| std::fs::write(format!("{folder}/{path}"), string(&data[key])).unwrap();
            match source.get("items") {
                Some(chosen) => {
                    items(chosen).iter().for_each(|item| write(string(&item["key"]), string(&item["path"])))
                }
                None => data.as_object().unwrap().keys().for_each(|key| write(key, key)),
            }
        }
    }
}
