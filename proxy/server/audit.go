package server

import (
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// logDisclosure logs the first time that a caller gets a credential or a
// sensitive path.
func (s *Server) logDisclosure(a *account, access *providers.Access, what *providers.Disclosure) {
	if !a.journal.disclosed(access, what) {
		return
	}
	fields := callerFields(access)
	if what.Path != "" {
		s.audit.Info("sensitive path served", append(fields, zap.String("path", report.Truncate(what.Path, maxLoggedPath)))...)
		return
	}
	idKey := "accessKeyId"
	if what.Resource != "" {
		idKey = "tokenDigest"
	}
	s.audit.Info("credential served", append(fields,
		zap.String("identity", what.Identity),
		optional("resource", what.Resource),
		optional(idKey, what.CredentialID),
	)...)
}

func callerFields(access *providers.Access) []zap.Field {
	address, _ := access.Caller.Addr.MarshalText() // empty while the caller is unknown
	return []zap.Field{
		optional("address", string(address)),
		optional("namespace", access.Caller.Namespace),
		optional("pod", access.Caller.Pod),
		optional("uid", access.Caller.UID),
		optional("serviceAccount", access.Caller.ServiceAccount),
		optional("rule", access.Grant.Rule),
	}
}

func optional(key, value string) zap.Field {
	if value == "" {
		return zap.Skip()
	}
	return zap.String(key, value)
}
