// A dashboard file in terms of Grafana's schema, which by itself leaves each panel's options untyped.
import type { Dashboard, FieldConfig, Panel, RowPanel } from "@grafana/schema";
import type * as heatmap from "@grafana/schema/dist/esm/raw/composable/heatmap/panelcfg/x/HeatmapPanelCfg_types.gen";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as timeseries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON has strings in place of enums.
type Json<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;
// Grafana fills in the options that a panel leaves out.
type Sparse<T> = T extends object ? { [Key in keyof T]?: Sparse<T[Key]> } : T;

type PanelOf<Type, Options, Custom> = Omit<Panel, "type" | "options" | "fieldConfig"> & {
  type: Type;
  options: Sparse<Options>;
  fieldConfig: { defaults: Omit<FieldConfig, "custom"> & { custom?: Custom }; overrides: [] };
};

export type DashboardFile = Json<
  Omit<Dashboard, "panels"> & {
    panels: Array<
      | RowPanel
      | PanelOf<"heatmap", heatmap.Options, heatmap.FieldConfig>
      | PanelOf<"stat", stat.Options, never>
      | PanelOf<"timeseries", timeseries.Options, timeseries.FieldConfig>
    >;
  }
>;
