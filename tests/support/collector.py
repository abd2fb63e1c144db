"""An OTLP receiver, built on the protocol's own generated classes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.commands import until


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.metrics = [], {}
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
                else:
                    for group in ExportMetricsServiceRequest.FromString(body).resource_metrics[0].scope_metrics:
                        collector.metrics |= {metric.name: metric for metric in group.metrics}
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._http.server_port}"}
        self.env["OTEL_BSP_SCHEDULE_DELAY"] = "100"

    def listen_for_grpc(self):
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}

    def Export(self, request, context):
        self.spans += [span for r in request.resource_spans for scope in r.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, id):
        """The request's span, and the spans under it by name."""

        def root():
            return next((s for s in self.spans if s.trace_id.hex() == id and s.kind == s.SPAN_KIND_SERVER), None)

        request = until(root, 20)
        return request, {span.name: span for span in self.spans if span.parent_span_id == request.span_id}

    def close(self):
        self._http.shutdown()
        self._http.server_close()


def attributes(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


def seconds(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
