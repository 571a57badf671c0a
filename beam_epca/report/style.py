"""The report's colors and style sheet."""

BLUE = "#1f6fb2"
ORANGE = "#d9700f"
GRAY = "#a3abb5"
TEXT_COLOR = "#1d2630"
GRID_COLOR = "#e3e7eb"
# The categorical palette, for class labels and for the series of a line chart.
PALETTE = (
    BLUE,
    ORANGE,
    "#1a9b6c",
    "#c9407f",
    "#7655c4",
    "#d8b511",
    "#4fbbe0",
    "#7d4f2a",
    "#1d2630",
)

STYLE_SHEET = f"""
body {{ max-width: 1080px; margin: 0 auto; padding: 24px 16px 48px; color: {TEXT_COLOR};
  background: #fff; font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere;
  print-color-adjust: exact }}
h1 {{ margin: 0; font-size: 28px }}
h2 {{ margin: 32px 0 8px; padding-top: 16px; border-top: 1px solid {GRID_COLOR}; font-size: 20px }}
h3 {{ margin: 16px 0 4px; font-size: 15px }}
p {{ margin: 8px 0; max-width: 52em }}
small, dt, th, header p {{ color: #5b6672; font-weight: normal }}
img {{ display: block; width: 100%; max-width: 540px; margin-top: 8px }}
dl {{ display: grid; grid-template-columns: max-content 1fr; gap: 2px 20px; margin: 8px 0 }}
dd {{ margin: 0 }}
code {{ font-size: 13px; white-space: pre-wrap }}
table {{ width: 100%; border-collapse: collapse; font-size: 14px }}
th, td {{ padding: 4px 16px 4px 0; border-bottom: 1px solid {GRID_COLOR}; text-align: left;
  vertical-align: top; min-width: 5em }}
th {{ vertical-align: bottom; overflow-wrap: normal }}
.numeric {{ min-width: 0; text-align: right; font-variant-numeric: tabular-nums }}
td.numeric, .nowrap {{ white-space: nowrap }}
/* A shadow on the right edge indicates overflow, until the table is scrolled to its end. */
.scroll {{ overflow-x: auto; margin: 8px 0; background:
  linear-gradient(#fff, #fff) right / 16px 100% no-repeat local,
  linear-gradient(to left, {GRAY}, #fff) right / 12px 100% no-repeat }}
.charts, .cards {{ display: grid; gap: 0 32px }}
.charts {{ grid-template-columns: repeat(auto-fit, minmax(min(100%, 380px), 1fr)) }}
.cards {{ grid-template-columns: repeat(auto-fill, minmax(min(100%, 300px), 1fr)) }}
.loadings {{ display: grid; grid-template-columns: 72px max-content 1fr; gap: 2px 8px;
  align-items: center; font-size: 14px }}
.bar {{ height: 10px; background: linear-gradient({GRAY}, {GRAY}) center / 1px 100% no-repeat }}
.bar i {{ display: block; height: 100% }}
.legend {{ display: flex; flex-wrap: wrap; gap: 2px 20px; padding: 0; margin: 8px 0;
  list-style: none }}
.legend li {{ display: flex; align-items: baseline; gap: 6px }}
.legend i, .legend small {{ flex: none }}
.legend i {{ width: 10px; height: 10px; border-radius: 50% }}
"""
