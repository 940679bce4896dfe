"""Loop nests: element-wise work, reductions, copies and scans."""
